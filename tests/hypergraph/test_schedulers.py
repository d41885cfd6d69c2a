"""JAX's real detectors, on mocks of the environment, of MPI and of a cloud's metadata. No socket is opened."""

import importlib.machinery
import os
import socket
import sys
from types import SimpleNamespace

import jax
import pytest
from jax._src import clusters
from jax._src.clusters import cloud_tpu_cluster

from easydel.core.hypergraph import ElasticLauncher
from easydel.core.hypergraph.launch import cluster, schedulers

SLURM_JOB = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "2"}
SRUN = SLURM_JOB | {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_STEP_NUM_NODES": "2"}
# mpirun starts its daemons as a Slurm step on the other machines, and each rank inherits its daemon's variables.
DAEMON = SRUN | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_NODES": "1"}
MPI_5 = {f"OMPI_COMM_WORLD_{name}": n for name, n in {"SIZE": "8", "RANK": "6", "LOCAL_RANK": "2"}.items()}
MPI_5 |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
MPI_4 = MPI_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://first:34911"}
POD = {"agent-worker-number": "1", "worker-network-endpoints": "a:0:first,b:1:second", "tpu-env": ""}


@pytest.fixture
def machine(monkeypatch):
    """Sets up a machine. Gives a function that joins, and returns the host, count, rank and GPUs that JAX would use."""

    def refuse(*arguments, **options):
        pytest.fail(f"reached for {arguments}")

    def machine(variables, metadata=None, has_tpus=False, platforms=None):
        joined = []

        def initialize(cluster_detection_method, num_processes=None, process_id=None, local_device_ids=None, **_):
            place = variables.get("JAX_COORDINATOR_ADDRESS"), num_processes, process_id, local_device_ids
            if cluster_detection_method != "deactivate":
                place = clusters.ClusterEnv.auto_detect_unset_distributed_params(*place, cluster_detection_method, 1)
            joined.append((place[0].partition(":")[0], *place[1:]))

        def join(**options):
            launcher = ElasticLauncher(**options)
            launcher.join()
            assert not launcher.needs_workers
            return joined.pop() if joined else None

        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(cluster, "initialize", initialize)
        monkeypatch.setattr(
            schedulers, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": platforms}))
        )
        for module in (cloud_tpu_cluster, clusters.cluster):
            monkeypatch.setattr(module, "running_in_cloud_tpu_vm", has_tpus)
        monkeypatch.setattr(
            cloud_tpu_cluster, "get_metadata", (lambda key: (metadata[key], 200)) if metadata else refuse
        )
        monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", lambda *arguments: None)
        for name in ("socket", "getaddrinfo", "gethostbyname"):
            monkeypatch.setattr(socket, name, refuse)
        return join

    assert not jax.distributed.is_initialized()
    return machine


@pytest.mark.parametrize(
    "variables",
    [
        {},
        SLURM_JOB,
        SRUN | {"SLURM_NTASKS": "1"},
        SRUN | MPI_5 | {"OMPI_COMM_WORLD_SIZE": "1"},
        {"KUBERNETES_SERVICE_HOST": "api"},
        {"TPU_WORKER_HOSTNAMES": "first,second"},
    ],
)
def test_a_lone_process_joins_nothing_and_asks_no_one(machine, variables):
    assert machine(variables)() is None


def test_srun(machine):
    join = machine(SRUN)
    assert join(nnodes="1:2") == ("node1", 4, 3, [1])
    with pytest.raises(ValueError, match="2 nodes, outside nnodes='3:4'"):
        join(nnodes="3:4")


@pytest.mark.parametrize("around", [{}, SLURM_JOB, DAEMON, DAEMON | {"SLURM_NTASKS": "2"}])
def test_mpiruns_ranks_win_inside_a_slurm_job(machine, monkeypatch, around):
    assert machine(around | MPI_4)(nnodes=2) == ("first", 8, 6, [2])
    assert machine(around | MPI_5 | {"JAX_COORDINATOR_ADDRESS": "first:1"})(nnodes=2) == ("first", 8, 6, [2])

    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"pip install mpi4py.*JAX_COORDINATOR_ADDRESS"):
        machine(around | MPI_5)()
    world = SimpleNamespace(Get_rank=lambda: 6, Get_size=lambda: 8, bcast=lambda value, root: "first:1")
    world.Split_type = lambda kind: SimpleNamespace(Get_rank=lambda: 2)
    mpi, spec = SimpleNamespace(COMM_WORLD=world, COMM_TYPE_SHARED=0), importlib.machinery.ModuleSpec("mpi4py", None)
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi, __spec__=spec))
    assert machine(around | MPI_5)(nnodes=2) == ("first", 8, 6, [2])


def test_tpu_pods(machine):
    assert machine({}, POD, has_tpus=True)(nnodes="2:4") == ("first", 2, 1, None)
    in_gke = {"TPU_WORKER_HOSTNAMES": "first,second,third", "TPU_WORKER_ID": "2"}
    assert machine(in_gke, POD, has_tpus=True)() == ("first", 3, 2, None)
    slices = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1", "MEGASCALE_COORDINATOR_ADDRESS": "first"}
    one_host_each = slices | {"TPU_WORKER_HOSTNAMES": "second", "TPU_WORKER_ID": "0"}
    assert machine(one_host_each, has_tpus=True)() == ("first", 2, 1, None)


def test_one_tpu_host_runs_alone(machine):
    assert machine({}, POD | {"worker-network-endpoints": "first"}, has_tpus=True)() is None
    assert machine({"TPU_WORKER_HOSTNAMES": "localhost"}, has_tpus=True)(nnodes="1:2") is None
    assert machine({"TPU_SKIP_MDS_QUERY": "1"}, has_tpus=True)() is None
    assert machine({}, has_tpus=True)(standalone=True) is None


def test_a_cpu_run_on_a_tpu_host_asks_no_one(machine):
    assert machine({}, has_tpus=True, platforms="cpu")() is None
    assert machine({}, has_tpus=True)(devices="cpu") is None
