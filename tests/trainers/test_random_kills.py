"""200 kills at seeded random moments of steps, saves and exports cost no bit and leave no export half written."""

import collections
import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest

from easydel.infra.elarge_model.cli import main
from easydel.trainers import export, train
from tests.trainers import tiny

pytestmark = pytest.mark.slow
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
STEPS = 24
TRAINER = {"max_training_steps": STEPS, "scheduler": "cosine", "save_steps": 5, "save_total_limit": 1}
TRAINER |= {"evaluation_steps": 12, "save_interval_minutes": 0.002}

# Each command is forked from a process that has done the imports, which would otherwise take most of the time.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "easydel.trainers.training", "easydel.core.hypergraph.checkpoint.storage", "grain", "matplotlib.figure"]
)


def command(arguments, log):
    for descriptor in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    sys.exit(main(arguments))


def kill(arguments, log, moment, delay, number):
    """Sends the signal `delay` seconds after `moment()` first holds. False if the command had ended well by then."""
    (process := FORKS.Process(target=command, args=(arguments, log))).start()
    while process.is_alive() and not moment():
        time.sleep(0.0005)
    process.join(delay)
    if process.is_alive():
        with contextlib.suppress(ProcessLookupError):  # It ended just now, and the fork server has reaped it.
            os.kill(process.pid, number)
    process.join()
    assert process.exitcode in (0, -number, 128 + number), log.read_text()
    return process.exitcode != 0


def files(folder):
    """None for a folder that isn't there, so that an empty or partial one differs from it."""
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths} if folder.exists() else None


def figures(run):
    return [line | {"tokens_per_second": None} for line in tiny.metrics(run, "step")]


def is_new(folder, pattern):
    """Whether a path has been written since now. A killed command leaves its own behind."""

    def stamps():
        try:
            return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}
        except OSError:
            return set()

    before = stamps()
    return lambda: stamps() - before


@pytest.mark.parametrize("trainer", [{}, {"lora": {"rank": 4, "dropout": 0.2}}], ids=["whole", "lora"])
def test_80_kills_of_train(tmp_path, llama, trainer):
    def config(name):
        return tiny.config(
            tmp_path / name, llama, tiny.chats(40), mixture={"eval_fraction": 4}, trainer=TRAINER | trainer
        )

    whole, draw, kills = train(config("unbroken")).folder, random.Random(len(trainer)), collections.Counter()
    while kills.total() < 80:
        name = f"after-{kills.total()}"
        run, path, log = (tmp_path / name / part for part in ("run", "config.json", "log.txt"))
        settings = config(name)
        path.write_text(json.dumps(settings))
        while True:
            moments = {
                "start": (lambda: True, 1.5),
                "step": (is_new(run, "metrics.jsonl"), 0.3),
                "save": (is_new(run, "checkpoints/.*.partial"), 0.1),
                "export": (is_new(run, ".*.exporting/new"), 0.1),
                "swap": (is_new(run, ".*.exporting/during"), 0.004),
            }
            (place,) = draw.choices(list(moments), [1, 2, 4, 2, 2])
            moment, most = moments[place]
            killed = kill(["train", str(path)], log, moment, draw.uniform(0, most), number := draw.choice(SIGNALS))
            for part in "export", "adapter":
                assert files(run / part) in (None, files(whole / part)), (place, number)
            if not killed:
                break
            kills[place] += 1
        assert figures(run) == figures(whole) and files(run / "export") == files(whole / "export")
        assert [one.name for one in (run / "checkpoints").iterdir()] == [str(STEPS)]
        assert not list(run.glob(".*.exporting")) and "Traceback" not in log.read_text()
    assert kills["save"] >= 10 and kills["export"] + kills["swap"] >= 5, kills


def test_40_kills_of_an_export_over_an_earlier_one(tmp_path, llama):
    runs = [
        train(tiny.config(tmp_path / str(n), llama, trainer=one)).folder for n, one in enumerate([{}, {"lora": {}}])
    ]
    wanted = [files(export(run, run.parent / "out")) for run in runs]
    out, draw, kills = export(runs[0], tmp_path / "out"), random.Random(2), 0
    while kills < 40:
        run, before = draw.randrange(2), files(out)
        path, most = draw.choice([("new", 0.2), ("during", 0.004)])  # The second is written just before the swap.
        arguments, moment = ["export", str(runs[run]), str(out)], is_new(tmp_path, f".out.exporting/{path}")
        killed = kill(arguments, tmp_path / "log.txt", moment, draw.uniform(0, most), draw.choice(SIGNALS))
        assert files(out) in ((before, wanted[run], None) if killed else (wanted[run],))
        kills += killed
