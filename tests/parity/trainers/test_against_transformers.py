"""Whole runs against transformers with PyTorch."""

import numpy as np
import pytest
import torch
import transformers

from easydel.trainers import train
from tests.trainers import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH = 10, 2


def torch_losses(folder, rows, learning_rate):
    """AdamW as transformers' Trainer sets it up, on right-padded chats that its own tokenizer renders."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decayed], "weight_decay": 0.1 * decayed}
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, STEPS)
    losses = []
    for start in range(0, len(rows), BATCH):
        ids, labels = [], []
        for row in rows[start : start + BATCH]:
            whole = tokenizer.apply_chat_template(row["messages"])["input_ids"]
            prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
            whole = whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1]
            ids.append(torch.tensor(whole))
            labels.append(torch.tensor([-100] * len(prompt) + whole[len(prompt) :]))
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(ids, batch_first=True), labels=pad(labels, batch_first=True, padding_value=-100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", ["tied", "untied", pytest.param(SMOL, marks=pytest.mark.slow)])
def test_ten_steps_follow_pytorch_and_transformers_loads_the_export(tmp_path, made_by_transformers, name):
    folder = name if name == SMOL else made_by_transformers(tie_word_embeddings=name == "tied")
    rows, rate = tiny.chats(STEPS * BATCH), 1e-4 if name == SMOL else 3e-3
    trainer = {"max_training_steps": STEPS, "shuffle_train_dataset": False, "max_length": 64}
    trainer |= {"learning_rate": rate, "scheduler": "cosine", "warmup_steps": 2, "weight_decay": 0.1}
    result = train(tiny.config(tmp_path, folder, rows, mixture={"pack_tokens": False}, trainer=trainer))
    np.testing.assert_allclose(tiny.losses(result.folder), torch_losses(folder, rows, rate), atol=1e-3, rtol=0)

    exported = result.folder / "export"
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    ids = transformers.AutoTokenizer.from_pretrained(exported).apply_chat_template(rows[0]["messages"])["input_ids"]
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits
    tolerance = 1e-3 if name == SMOL else 1e-4
    np.testing.assert_allclose(result.model(np.array([ids])).logits, expected, atol=tolerance, rtol=0)
