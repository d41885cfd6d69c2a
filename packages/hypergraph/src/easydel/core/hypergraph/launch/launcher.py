"""Starting a run's processes, and joining them."""

from collections.abc import Sequence

import jax

from ..arguments import PathLike, local_path
from . import cluster, schedulers
from .options import LaunchOptions
from .supervisor import Supervisor


class ElasticLauncher(LaunchOptions):
    """Runs in this process, or in fresh workers joined by `jax.distributed` and restarted together when one fails.

    Workers are used when there are several nodes, several processes per node, or restarts.
    """

    @property
    def needs_workers(self) -> bool:
        """Whether this process should `launch` workers, rather than `join` and do the work."""
        if cluster.this_worker() or jax.distributed.is_initialized() or self.scheduler():
            return False
        return self.node_count > 1 or self.max_restarts > 0 or self.process_count() > 1

    def launch(self, command: Sequence[str], out_dir: PathLike | None = None) -> int:
        """Runs `command` as each of this node's workers, with `out_dir` locked and their logs in its `logs/`.

        Returns 0, or 128 plus the number of the signal that stopped them. Raises `ChildProcessError` if a worker fails
        with no restart left. The command must call `join` before it uses JAX.
        """
        return Supervisor(self, command, None if out_dir is None else local_path("a run folder", out_dir)).run()

    def join(self) -> None:
        """Connects this process to its peers, if a launcher or a scheduler started it. Call it before using JAX."""
        if worker := cluster.this_worker():
            cluster.join_launcher(worker)
        elif not jax.distributed.is_initialized() and (name := self.scheduler()):
            cluster.initialize(
                **schedulers.joining_arguments(name),
                initialization_timeout=self.timeouts["timeout"],
                heartbeat_timeout_seconds=self.timeouts["heartbeat_timeout"],
            )
