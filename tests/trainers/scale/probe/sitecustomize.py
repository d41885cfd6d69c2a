"""With this folder on PYTHONPATH, a worker notes what it reads, and suffers the accident in $ACCIDENT once."""

import json
import os
import signal
import time
from pathlib import Path


def instrument(rank, notes, accident):
    from easydel.core.hypergraph.checkpoint import storage
    from easydel.core.hypergraph.step import bound
    from easydel.trainers.data.batching import split

    read, step, save = split.MicroBatches.__getitem__, bound.BoundGraph.run_step, storage.start_saving

    def is_due(place, number):
        return accident[:3] == [place, number, rank] and not (notes / "accident").exists()

    def strike():
        (notes / "accident").touch()
        os.kill(os.getppid() if accident[3] == "SIGTERM" else os.getpid(), getattr(signal, accident[3]))
        time.sleep(2)  # The launcher passes SIGTERM on.

    def noting_read(self, index):
        batch = read(self, index)
        (notes / f"rank {rank} read {len(batch['input_ids'])} rows").touch()
        return batch

    def risky_step(self, number):
        result = step(self, number)
        if self.task.train and is_due("step", number):
            strike()
        return result

    def risky_save(manager, number, *arguments):
        save(manager, number, *arguments)
        if is_due("save", f".{number}.partial"):
            strike()

    split.MicroBatches.__getitem__, bound.BoundGraph.run_step = noting_read, risky_step
    storage.start_saving = risky_save


if "EASYDEL_WORKER" in os.environ:
    worker = json.loads(os.environ["EASYDEL_WORKER"])
    instrument(worker["rank"], Path(os.environ["NOTES"]), json.loads(os.environ["ACCIDENT"]))
