"""A task engine: a graph of tagged nodes, run by tasks that each compile to one JAX step and resume exactly."""

from typing import TYPE_CHECKING as TYPE_CHECKING

from .checkpoint.description import differences
from .checkpoint.run_folder import check_resume, find_checkpoint, read_fingerprint
from .graph.dataset import DatasetNode
from .graph.epochs import PerEpoch
from .graph.graph import ExecutableGraph
from .graph.module import ModuleNode
from .graph.nodes import Figures, LossNode, MetricNode, Node
from .graph.precision import GradScaler
from .graph.tasks import Counter, GlobalCounters, LoadCheckpointTask, Repeat, ResumeTaskFailed, SaveCheckpointTask, Task
from .hypergraph import HyperGraph
from .launch.launcher import ElasticLauncher
from .launch.lock import lock_run_folder
from .rounding import rounding_noise
from .signals import global_shared_events
from .step.divergence import Diverged
from .tracking.trackers import Tracker

__all__ = [
    "Counter",
    "DatasetNode",
    "Diverged",
    "ElasticLauncher",
    "ExecutableGraph",
    "Figures",
    "GlobalCounters",
    "GradScaler",
    "HyperGraph",
    "LoadCheckpointTask",
    "LossNode",
    "MetricNode",
    "ModuleNode",
    "Node",
    "PerEpoch",
    "Repeat",
    "ResumeTaskFailed",
    "SaveCheckpointTask",
    "Task",
    "Tracker",
    "check_resume",
    "differences",
    "find_checkpoint",
    "global_shared_events",
    "lock_run_folder",
    "read_fingerprint",
    "rounding_noise",
]
