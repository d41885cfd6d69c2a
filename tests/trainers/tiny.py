"""A tiny Llama with a byte-level tokenizer, and configs that train it."""

import json
import signal
from pathlib import Path
from unittest import mock

from easydel.infra.elarge_model import deep_merge
from tests.trainers.data.tokenizers import BOS, EOS, PAD, VOCAB_SIZE, write_tokenizer

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}


def write_model(folder, seed=0, **config):
    """A Hugging Face folder with random weights. `config` overrides config.json, `model_type` included."""
    from easydel.modules import load_model

    folder = write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA | config))
    load_model(folder, from_scratch=True, seed=seed).save_pretrained(folder)
    return folder


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def chats(count=24):
    """Of uneven lengths, so that rows hold one to three."""
    return [chat(f"{n}+{n}" + "?" * (n % 7), f"{2 * n}" + "!" * (n % 5)) for n in range(count)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def config(folder, model, /, rows=None, **sections):
    """A config that trains `model` into folder/run. Sections are merged in, as in `trainer={"seed": 1}`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    data = write_rows(folder / "rows.jsonl", chats() if rows is None else rows)
    base = {
        "model": {"name_or_path": str(model)},
        "loader": {"dtype": "fp32"},
        "mixture": {"informs": [{"data_files": data}], "cache_dir": str(folder / "cache")},
        "trainer": {
            "learning_rate": 3e-3,
            "total_batch_size": 2,
            "max_length": 96,
            "max_training_steps": 6,
            "save_directory": str(folder / "run"),
        },
    }
    return deep_merge(base, sections)


def stopped(config, step):
    """Trains until SIGTERM comes as `step` is logged, when the next step is running already."""
    from easydel.core.hypergraph.tracking.trackers import MetricsFile
    from easydel.trainers import train

    def log(self, line, log=MetricsFile.log):
        log(self, line)
        if line["step"] == step:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(MetricsFile, "log", log):
        assert train(config).step == step + 1


def metrics(run, key="loss"):
    """The lines of a run folder's metrics.jsonl that have `key`."""
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def losses(run):
    return [line["loss"] for line in metrics(run)]
