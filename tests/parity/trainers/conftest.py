import pytest
import torch
import transformers

from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML, write_tokenizer


@pytest.fixture(scope="session")
def made_by_transformers(tmp_path_factory):
    """Writes a tiny Llama whose weights are large enough for every part of it to matter."""

    def write(seed=0, model_class=transformers.LlamaForCausalLM, **config):
        # With nothing after the end of a turn, TRL's completions and our targets are the same tokens.
        template = CHATML.replace("<|im_end|>\n", "<|im_end|>")
        folder = write_tokenizer(tmp_path_factory.mktemp("llama"), chat_template=template)
        torch.manual_seed(seed)
        model_class(transformers.LlamaConfig(**tiny.LLAMA | config, initializer_range=0.1)).save_pretrained(folder)
        return str(folder)

    return write
