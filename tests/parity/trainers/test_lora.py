"""A LoRA run against PEFT's."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from easydel.modules import load_model
from easydel.trainers import train
from tests.trainers import tiny

ROWS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (12, 32)))
TRAINER = {"max_length": 32, "shuffle_train_dataset": False, "weight_decay": 0.1, "learning_rate": 3e-3}


def configure(folder, base, **sections):
    return tiny.config(folder, base, [{"input_ids": row} for row in ROWS.tolist()], **sections)


def check_peft_gives_the_exports_logits(base, folder):
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(folder / "export")(ROWS).logits
    torch.testing.assert_close(adapted(ROWS).logits, merged, atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert (adapted(ROWS).logits - merged).abs().max() > 0.1


def test_from_pefts_first_values_the_losses_are_pefts(tmp_path, made_by_transformers):
    base = made_by_transformers(tie_word_embeddings=True)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "start")
    factors = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, expected = torch.optim.AdamW(factors, lr=3e-3, weight_decay=0.1), []
    for batch in ROWS.split(2):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    config = configure(tmp_path, base, trainer=TRAINER)
    config["model"]["adapter"] = str(tmp_path / "start")
    folder = train(config).folder
    assert tiny.losses(folder) == pytest.approx(expected, abs=1e-4)
    check_peft_gives_the_exports_logits(base, folder)


@pytest.mark.slow
def test_a_qlora_export_is_the_rounded_base_with_the_adapter(tmp_path, made_by_transformers):
    base, settings = made_by_transformers(), {"quantization": {"model": "int8"}}
    folder = train(configure(tmp_path, base, trainer=TRAINER | {"lora": {"rank": 4}}, **settings)).folder
    load_model(base, base_config=settings).save_pretrained(tmp_path / "rounded")
    check_peft_gives_the_exports_logits(tmp_path / "rounded", folder)
