"""What transformers makes of our folders, and what we make of its class names."""

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.inference import infer_task
from easydel.modules import load_model
from tests.models import tiny
from tests.trainers.data.tokenizers import write_tokenizer

AUTO_CLASSES = {
    TaskType.AUDIO_CLASSIFICATION: "AUDIO_CLASSIFICATION",
    TaskType.CAUSAL_LM: "CAUSAL_LM",
    TaskType.IMAGE_CLASSIFICATION: "IMAGE_CLASSIFICATION",
    TaskType.IMAGE_TEXT_TO_TEXT: "IMAGE_TEXT_TO_TEXT",
    TaskType.SEQUENCE_CLASSIFICATION: "SEQUENCE_CLASSIFICATION",
    TaskType.SEQUENCE_TO_SEQUENCE: "SEQ_TO_SEQ_CAUSAL_LM",
    TaskType.SPEECH_SEQUENCE_TO_SEQUENCE: "SPEECH_SEQ_2_SEQ",
    TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION: "ZERO_SHOT_IMAGE_CLASSIFICATION",
}


@pytest.mark.parametrize("task", AUTO_CLASSES)
def test_a_class_has_the_task_of_its_auto_class(task):
    names = getattr(modeling_auto, f"MODEL_FOR_{AUTO_CLASSES[task]}_MAPPING_NAMES")
    families = [family for family in registry.model_types() if task in registry.classes(family) and family in names]
    assert families
    for family in families:
        config = transformers.AutoConfig.for_model(family).to_dict() | {"architectures": [names[family]]}
        assert infer_task(config, registry) is infer_task(config, registry, as_saved=True) is task, family


def test_transformers_chats_with_a_saved_folder(tmp_path):
    base = write_tokenizer(tiny.save(tmp_path / "base", vocab_size=260))
    model = load_model(base, from_scratch=True, initializer_range=0.3)
    model.save_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="np")["input_ids"]
    assert tokenizer.decode(ids[0]) == "<|im_start|>user\nHi<|im_end|>\n"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.tensor(ids)).logits
    torch.testing.assert_close(theirs, torch.tensor(model(ids).logits.tolist()), atol=1e-4, rtol=0)
