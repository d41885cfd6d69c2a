"""A task engine: a graph of tagged nodes, run by tasks that each compile to one JAX step and resume exactly."""

from typing import TYPE_CHECKING as TYPE_CHECKING

from .dataset import DatasetNode
from .executable import ExecutableGraph
from .graph import HyperGraph
from .launcher import ElasticLauncher
from .module import ModuleNode
from .nodes import LossNode, MetricNode, Node
from .precision import GradScaler
from .rounding import rounding_noise
from .run_folder import check_resume, lock_run_folder, read_fingerprint
from .signals import global_shared_events
from .tasks import Counter, GlobalCounters, LoadCheckpointTask, Repeat, ResumeTaskFailed, SaveCheckpointTask, Task

__all__ = [
    "Counter",
    "DatasetNode",
    "ElasticLauncher",
    "ExecutableGraph",
    "GlobalCounters",
    "GradScaler",
    "HyperGraph",
    "LoadCheckpointTask",
    "LossNode",
    "MetricNode",
    "ModuleNode",
    "Node",
    "Repeat",
    "ResumeTaskFailed",
    "SaveCheckpointTask",
    "Task",
    "check_resume",
    "global_shared_events",
    "lock_run_folder",
    "read_fingerprint",
    "rounding_noise",
]
