from pathlib import Path

import datasets
import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from easydel.trainers import train
from easydel.trainers.step import assembly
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


@pytest.fixture(scope="module")
def policy(made_by_transformers):
    return made_by_transformers()


@pytest.fixture(scope="module")
def other(made_by_transformers):
    return made_by_transformers(seed=1)


@pytest.fixture
def our_step(tmp_path, monkeypatch):
    """Gives the loss and, by Hugging Face's names, the gradient: what a step of SGD at rate 1 takes off the weights."""
    monkeypatch.setattr(assembly, "build_optimizer", lambda *_: optax.sgd(1.0))

    def step(model, rows, trainer, **sections):
        trainer |= {"total_batch_size": len(rows), "max_training_steps": 1, "shuffle_train_dataset": False}
        run = train(tiny.config(tmp_path, model, rows, trainer=trainer | {"clip_grad": 0}, **sections)).folder
        before, after = (load_file(Path(folder) / "model.safetensors") for folder in (model, run / "export"))
        return tiny.losses(run)[0], {name: before[name] - after[name] for name in before}

    return step


@pytest.fixture
def their_trainer(tmp_path):
    def build(trainer_class, config_class, folder, rows, options, **arguments):
        config = config_class(
            output_dir=str(tmp_path / "trl"),
            per_device_train_batch_size=options.pop("batch", len(rows)),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to="none",
            **options,
        )
        trainer = trainer_class(
            model=arguments.pop("model", None)
            or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            **{"processing_class": transformers.AutoTokenizer.from_pretrained(folder), **arguments},
        )
        trainer.model.train()
        return trainer

    return build
