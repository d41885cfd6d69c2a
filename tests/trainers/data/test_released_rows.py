"""Edition 1 gives what release 8e7967f gave. Every expected value here was printed by that release."""

import pytest

from easydel.trainers.data import load_tokenizer, prepare_data, run_length

PROMPT = "<|im_start|>user\n2+3?<|im_end|>\n<|im_start|>assistant\n"
FIVE, SIX = "5<|im_end|>", "6<|im_end|>"


@pytest.mark.parametrize(
    ("kind", "method", "row", "digest"),
    [
        ("tokens", "sft", {"prompt": PROMPT, "completion": FIVE}, "4bb3f9de75c9"),
        ("tokens", "sft", {"text": f"{PROMPT}{FIVE}\n"}, "1e4027180e52"),
        ("tokens", "sft", {"instruction": None, "input": "be brief", "output": "Paris"}, "c7d3106b2c79"),
        ("tokens", "sft", {"question": "What?", "answer": "A kettle.", "videos": ["kettle.mp4"]}, "8286d84d5513"),
        ("pairs", "dpo", {"prompt": PROMPT, "chosen": FIVE, "rejected": SIX}, "d01a8ff72606"),
        ("pairs", "dpo", {"chosen": f"{PROMPT}{FIVE}\n", "rejected": f"{PROMPT}{SIX}\n"}, "d6b31d25c6b3"),
        ("pairs", "reward", {"prompt": "Hi", "chosen": "y" * 300, "rejected": "No"}, "733f5f730fa6"),
        ("unpaired", "kto", {"prompt": PROMPT, "completion": FIVE, "label": True}, "8c9c18a6021a"),
        ("prompts", "grpo", {"Prompt": PROMPT, "Gold Answer": 5}, "cc57ef4c4b91"),
    ],
)
def test_examples(bench, kind, method, row, digest):
    data = bench.prepare([row], kind, trainer_type=method, mixture={"rules": 1})
    assert data.fingerprint["content"][0].startswith(digest)


def test_the_split(bench):
    data = bench.prepare([{"input_ids": [n, n]} for n in range(20)], mixture={"eval_fraction": 0.25, "rules": 1})
    assert data.eval.batches(0, 5)[0]["input_ids"][:, 0].tolist() == [4, 6, 9, 15, 16]
    assert data.fingerprint == {
        "content": ["a0ddd6f6fbfd5d53b3368238d57e2d57"],
        "weights": None,
        "eval_fraction": 0.25,
        "pack_tokens": False,
        "streaming": False,
        "max_length": 256,
        "shuffle_seed": None,
        "labels": None,
    }


def test_the_number_of_steps(bench):
    informs = (
        {"data_files": [{"input_ids": [1] * n} for n in range(2, 60, 5)], "weight": 2},
        {"data_files": [{"input_ids": [2] * n} for n in range(2, 60, 3)], "weight": 1},
    )
    trainer = {"num_train_epochs": 200, "max_training_steps": None, "total_batch_size": 1, "max_length": 64}
    config = bench.config(informs, mixture={"pack_tokens": True, "rules": 1}, shuffle_train_dataset=True, **trainer)
    assert run_length(config, prepare_data(config, load_tokenizer(config.model, rules=1), "tokens", {})).steps == 3165
