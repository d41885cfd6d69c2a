"""Whether a scheduler started this process as one of several, and how to join the others. JAX's detectors decide."""

import os
from importlib.util import find_spec
from typing import Any

import jax
from jax._src import clusters  # JAX has no public way to ask without joining.

_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"


def scheduler(platform: str | None = None) -> str | None:
    """JAX's name for it. It asks a cloud's metadata address only on a machine whose TPU chips JAX may use."""
    if _is_unknown_mpi():
        return "mpi4py" if int(os.environ[_MPI_SIZE]) > 1 else None
    found = _detected(platform)
    if found and found.name == "gketpu" and _is_one_tpu_host():
        return None
    return found.name if found and found.get_process_count() > 1 else None


def scheduled_nodes(platform: str | None = None) -> int | None:
    """How many machines the scheduler has given this job."""
    env = os.environ
    for name in ("EASYDEL_NNODES", "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"):
        # Under mpirun a Slurm step holds only MPI's daemons, and leaves out the first machine.
        if name in env and not (name == "SLURM_STEP_NUM_NODES" and _MPI_SIZE in env):
            return int(env[name])
    if _MPI_SIZE in env:
        return int(env[_MPI_SIZE]) // int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    found = _detected(platform)
    if not found or not found.name.endswith("tpu"):
        return None
    return 1 if found.name == "gketpu" and _is_one_tpu_host() else found.get_process_count()


def joining_arguments(name: str) -> dict[str, Any]:
    """For `jax.distributed.initialize`."""
    env = os.environ
    if name == "mpi4py" and "JAX_COORDINATOR_ADDRESS" in env:
        return {
            "cluster_detection_method": "deactivate",
            "num_processes": int(env[_MPI_SIZE]),
            "process_id": int(env["OMPI_COMM_WORLD_RANK"]),
            "local_device_ids": None if "JAX_LOCAL_DEVICE_IDS" in env else [int(env["OMPI_COMM_WORLD_LOCAL_RANK"])],
        }
    if name == "mpi4py" and not find_spec("mpi4py"):
        raise ImportError(
            "under this version of Open MPI, JAX finds the other processes through mpi4py: pip install mpi4py, "
            "or name a free port on the first machine with mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT"
        )
    return {"cluster_detection_method": name}


def _is_unknown_mpi() -> bool:
    """Open MPI 5 lacks the variable that JAX knows it by. Inside a Slurm job, JAX would take its daemons' ranks."""
    return _MPI_SIZE in os.environ and not clusters.OmpiCluster.is_env_present()


def _is_one_tpu_host() -> bool:
    """JAX would ask the metadata address for the number of slices, which a notebook's machine may not reach."""
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return "," not in hosts and os.environ.get("MEGASCALE_NUM_SLICES", "1") == "1"


def _detected(platform: str | None) -> type[clusters.ClusterEnv] | None:
    """Kubernetes is left out: any pod looks like one of a job, and to tell them apart takes its API."""
    known: list[type[clusters.ClusterEnv]] = [clusters.OmpiCluster, clusters.SlurmCluster]
    if "tpu" in (platform or jax.config.values["jax_platforms"] or "tpu"):
        known += [clusters.GkeTpuCluster, clusters.GceTpuCluster]
    return next((one for one in known if one.is_env_present()), None)
