"""Runs the data pipeline in a scratch folder, and spells its results out as text."""

import json
import logging
from itertools import groupby

import numpy as np

from easydel.infra.elarge_model import load_settings
from easydel.trainers.data import load_tokenizer, prepare_data
from tests.trainers.data.tokenizers import SPECIAL_TOKENS, write_tokenizer

METHODS = {"pairs": "dpo", "unpaired": "kto", "prompts": "grpo"}


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.model = write_tokenizer(folder / "model")

    def write(self, name, content):
        """`content` is bytes, text, or rows for JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def config(self, data, kind="tokens", *, inform=(), mixture=(), model=(), **trainer):
        informs = list(data) if isinstance(data, tuple) else [{"data_files": data, **dict(inform)}]
        defaults = {"trainer_type": METHODS.get(kind, "sft"), "shuffle_train_dataset": False, "max_length": 256}
        defaults |= {"reward_funcs": ["exact_match"]} if kind == "prompts" else {}
        return load_settings(
            {
                "model": {"name_or_path": str(self.model), **dict(model)},
                "mixture": {"informs": informs, "pack_tokens": False, **dict(mixture)},
                "trainer": defaults | {"max_training_steps": 1} | trainer,
            }
        )

    def prepare(self, data, kind="tokens", *, hf_config=(), **settings):
        """`data` is `data_files`, or a tuple of informs."""
        cfg = self.config(data, kind, **settings)
        return prepare_data(cfg, load_tokenizer(cfg.model, cfg.loader, cfg.mixture.rules), kind, dict(hf_config))

    @staticmethod
    def warnings(caplog):
        """Those about data, not about the config."""
        warned = (record for record in caplog.records if record.levelno >= logging.WARNING)
        return [record.getMessage() for record in warned if "elarge_model" not in record.name]

    def read(self, data, **settings):
        return documents(self.prepare(data, **settings).train.batches(0, 4))

    def batch(self, data, kind, size=4, **settings):
        return self.prepare(data, kind, **settings).train.batches(0, size)[0]


def spell(ids):
    return b"".join(SPECIAL_TOKENS[i - 256].encode() if i >= 256 else bytes([i]) for i in ids).decode(errors="replace")


def documents(batches):
    """Every document in the batches, with «» around its targets."""
    found = []
    for batch in batches:
        arrays = (batch[name].reshape(-1, batch[name].shape[-1]) for name in ("input_ids", "segment_ids", "targets"))
        for ids, segments, targets in zip(*arrays, strict=True):
            assert (targets[segments == 0] == -100).all()
            for segment in range(1, segments.max() + 1):
                own, predicted = ids[segments == segment], targets[segments == segment]
                assert predicted[-1] == -100, "a target crosses the end of its document"
                assert ((predicted[:-1] == -100) | (predicted[:-1] == own[1:])).all()
                marked = zip(own.tolist(), np.roll(predicted != -100, 1), strict=True)
                runs = [(target, spell(i for i, _ in run)) for target, run in groupby(marked, key=lambda pair: pair[1])]
                found.append("".join(f"«{text}»" if target else text for target, text in runs))
    return found


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def reply(text):
    return f"<|im_start|>assistant\n«{text}<|im_end|>»\n"


def exchange(question, answer):
    return turn("user", question) + reply(answer)


def plain(text):
    return f"{text[0]}«{text[1:]}<|im_end|>»"


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
