"""`easydel train`, killed at seeded random moments and started again, ends exactly like a run that was left alone."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

from easydel.trainers import train
from tests.trainers import tiny

pytestmark = pytest.mark.heavy
STEPS = 60


class Run:
    def __init__(self, folder, model, **trainer):
        settings = {
            "max_training_steps": STEPS,
            "gradient_accumulation_steps": 2,
            "shuffle_train_dataset": True,
            "scheduler": "cosine",
            "save_steps": 7,
            "save_total_limit": 2,
            "evaluation_steps": 20,
        }
        mixture = {"pack_tokens": True, "eval_fraction": 4}
        config = tiny.config(folder, model, tiny.chats(64), mixture=mixture, trainer=settings | trainer)
        self.config, self.folder, self.log = folder / "config.json", folder / "run", folder / "log.txt"
        self.config.write_text(json.dumps(config))

    def start(self):
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "easydel.infra.elarge_model", "train", str(self.config)]
            return subprocess.Popen(command, stdout=log, stderr=log)

    def finish(self):
        assert self.start().wait() == 0, self.log.read_text()

    def kill(self, when, number=signal.SIGKILL):
        """Starts the run, sends the signal once `when()` holds, and gives the exit status."""
        with self.start() as process:
            try:
                while True:
                    assert process.poll() is None, self.log.read_text()
                    if when():
                        process.send_signal(signal.SIGSTOP)  # Frozen, it can't slip past the moment.
                        if when():
                            break
                        process.send_signal(signal.SIGCONT)
                    time.sleep(0.002)
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
                return process.wait()
            finally:
                process.kill()

    def lines(self):
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def past(self, extra_lines):
        target = self.lines() + extra_lines
        return lambda: self.lines() >= target

    def saving(self, extra_lines):
        past = self.past(extra_lines)
        return lambda: past() and any(self.folder.glob("checkpoints/.*.partial/*"))

    def outcome(self):
        """Every logged number but the speed, and the bytes of the exported weights."""
        lines = [{**line, "tokens_per_second": None} for line in tiny.metrics(self.folder, "step")]
        return lines, {path.name: path.read_bytes() for path in self.folder.glob("*/*.safetensors")}


def check(whole, broken):
    train(whole.config)
    broken.finish()
    lines, weights = whole.outcome()
    assert weights and [line["step"] for line in lines if "loss" in line] == list(range(1, STEPS + 1))
    assert broken.outcome() == (lines, weights)
    assert sorted(path.name for path in (broken.folder / "checkpoints").iterdir()) == ["56", "60"]
    assert "resuming from step" in broken.log.read_text() and "Traceback" not in broken.log.read_text()


def test_sigkill_in_a_step_and_in_a_save(llama, tmp_path):
    whole, broken = (Run(tmp_path / name, llama, lora={"rank": 4, "dropout": 0.2}) for name in ("whole", "broken"))
    rng = random.Random(0)
    assert broken.kill(broken.past(rng.randint(16, 24))) == -signal.SIGKILL
    assert broken.kill(broken.saving(rng.randint(4, 12))) == -signal.SIGKILL
    assert any(broken.folder.glob("checkpoints/.*.partial"))
    check(whole, broken)


@pytest.mark.slow
def test_many_kills_and_both_signals_while_training_every_weight(llama, tmp_path):
    whole, broken = (Run(tmp_path / name, llama) for name in ("whole", "broken"))
    rng = random.Random(1)
    deadline = time.monotonic() + rng.uniform(1, 4)
    assert broken.kill(lambda: time.monotonic() > deadline) == -signal.SIGKILL
    for moment in rng.sample([broken.past, broken.saving] * 2, 4):
        assert broken.kill(moment(rng.randint(1, 4))) == -signal.SIGKILL
    for number in (signal.SIGINT, signal.SIGTERM):
        assert broken.kill(broken.past(rng.randint(1, 3)), number) == 128 + number
        assert f"stopped by {number.name}" in broken.log.read_text()
    check(whole, broken)
