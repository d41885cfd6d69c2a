import collections
import errno
import hashlib
import json
import math
import resource
import shutil
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from easydel.core.hypergraph import (
    HyperGraph,
    LoadCheckpointTask,
    ModuleNode,
    Node,
    SaveCheckpointTask,
    Task,
    global_shared_events,
)
from easydel.core.hypergraph.checkpoint import storage
from easydel.core.hypergraph.checkpoint.digest import digest
from tests.hypergraph.toys import (
    W0,
    Holder,
    Linear,
    descend,
    flip_a_bit_of,
    host_graph,
    loss_and_gradient,
    metrics,
    regression,
    rows,
    saved_steps,
    weight,
)

pytestmark = pytest.mark.usefixtures("no_plot")
FIXTURES = Path(__file__).parent / "fixtures"
BATCHES = [rows()[:4], rows()[4:]] * 3


def weights_only(**modules):
    graph = HyperGraph()
    for name, module in modules.items():
        graph.add(name, ModuleNode(module), tags=name if len(modules) > 1 else "*")
    return graph


def test_a_nodes_state_comes_back_with_its_types(tmp_path):
    Pair = collections.namedtuple("Pair", "first second")
    plain = {"z": None, 3: (1.5, "é", b"\xff", {2}), "big": 2**100, "inf": float("inf"), "list": [True, {}]}
    arrays = {
        "device": jnp.asarray(np.arange(3).astype(jnp.bfloat16)),
        "empty": jnp.asarray(np.zeros((0, 2), np.float32)),
        "host": np.array([[1.0, np.pi]]),
        "text": np.array(["a", "bc"]),
        "scalar": np.int8(3),
        "pair": Pair(jnp.asarray(np.float32(4)), 5),
    }
    graph = HyperGraph()
    node = graph.add("node", Holder({"plain": plain, "key": jax.random.key(7), **arrays}))
    assert graph.save_checkpoint(tmp_path / "saved") == str(tmp_path / "saved")
    node.state = {"pair": Pair(0, 0)}
    graph.load_checkpoint(tmp_path / "saved", strict=True)
    assert repr(node.state.pop("plain")) == repr(plain)
    assert jax.random.key_data(node.state.pop("key")).tolist() == [0, 7]
    assert repr(node.state) == repr(arrays)
    node.state = {"file": object()}
    with pytest.raises(ValueError, match=r"node\.file is a object"):
        graph.save_checkpoint(tmp_path / "saved")


def test_tags_choose_what_is_saved_and_loaded(tmp_path):
    graph = weights_only(a=Linear(1.0), b=Linear(2.0))
    graph.run([SaveCheckpointTask(tmp_path / "both"), SaveCheckpointTask(tmp_path / "a", tags="a")])
    for path, tags, expected in (("both", "*", [1, 2]), ("both", "b", [0, 2]), ("a", "*", [1, 0])):
        other = weights_only(a=Linear(0.0), b=Linear(0.0))
        other.run(LoadCheckpointTask(tmp_path / path, tags=tags))
        assert [weight(other, "a/a"), weight(other, "b/b")] == expected


def test_the_graphs_attributes_are_the_defaults(tmp_path):
    graph = weights_only(a=Linear(1.0), b=Linear(2.0))
    graph.save_to = graph.resume_from = tmp_path / "saved"
    graph.dry_run = graph.strict = True
    graph.save_checkpoint()
    with pytest.raises(FileNotFoundError):
        graph.load_checkpoint()
    graph.dry_run, graph.save_tags = False, "a"
    graph.save_checkpoint()
    with pytest.raises(ValueError, match="b/b is not saved"):
        graph.load_checkpoint()
    graph.resume_tags = "a"
    graph["a/a"].module.w.set_raw_value(jnp.asarray(np.float32(9)))
    graph.load_checkpoint()
    assert weight(graph, "a/a") == 1


def test_mismatches_raise_when_strict_and_otherwise_warn(tmp_path, caplog):
    def net(**shapes):
        return nnx.Dict(
            {name: nnx.Param(jnp.asarray(np.full(n, len(shapes), np.float32))) for name, n in shapes.items()}
        )

    weights_only(net=net(same=1, resized=2, old=1, older=1)).save_checkpoint(tmp_path / "saved")
    graph = weights_only(net=net(same=1, resized=3, new=1))
    named = r"new is not saved.*old is not in the module.*resized has shape \(3,\), but \(2,\)"
    with pytest.raises(ValueError, match=named):
        graph.load_checkpoint(tmp_path / "saved", strict=True)
    assert graph["net"].module["same"][...] == 3
    graph.load_checkpoint(tmp_path / "saved")
    graph.load_checkpoint(tmp_path / "missing")
    assert graph["net"].module["same"][...] == 4
    assert "resized has shape" in caplog.text and "no checkpoint at" in caplog.text
    with pytest.raises(FileNotFoundError, match="missing"):
        graph.run([], resume_from=tmp_path / "missing")


def test_saving_replaces_a_checkpoint_but_never_other_files(tmp_path):
    for value in (1.0, 2.0, 3.0):
        weights_only(net=Linear(value)).save_checkpoint(tmp_path / "best")
    (graph := weights_only(net=Linear(0.0))).load_checkpoint(tmp_path / "best", strict=True)
    assert weight(graph) == 3 and len(list((tmp_path / "best").glob("arrays*"))) == 1
    with pytest.raises(ValueError, match="not a checkpoint"):
        graph.save_checkpoint(tmp_path)


def test_frozen_parameters_can_be_left_out(tmp_path):
    net = Linear()
    net.base = nnx.Param(jnp.asarray(W0))
    regression(net=net, trainable=nnx.PathContains("w"), save_frozen=False).save_checkpoint(tmp_path)
    text = (tmp_path / "graph.json").read_text()
    assert "module.w" in text and "module.base" not in text


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    regression().run(Task(steps=4), out_dir=folder, save_steps=1, save_total_limit=2)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


def data_file(folder):
    return next(path for path in (folder / "arrays").rglob("d/*") if path.is_file())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: data_file(folder).write_bytes(data_file(folder).read_bytes()[:-1]),
        lambda folder: flip_a_bit(data_file(folder)),
        lambda folder: shutil.rmtree(folder / "arrays"),
        lambda folder: flip_a_bit(folder / "graph.json"),
        lambda folder: (folder / "graph.json").write_text(""),
        lambda folder: (folder / "graph.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_gives_a_warning_and_the_one_before(run, damage, caplog):
    assert saved_steps(run) == [3, 4]
    damage(run / "checkpoints" / "4")
    graph = weights_only(net=Linear())
    assert graph.load_checkpoint(run, strict=True) == str(run / "checkpoints" / "3")
    np.testing.assert_allclose(weight(graph), descend(BATCHES[:3])[0], rtol=1e-5)
    assert "checkpoints/4" in caplog.text and "the one before" in caplog.text


def test_a_flipped_bit_that_orbax_misses_is_found(tmp_path, caplog):
    values = np.random.default_rng(0).normal(size=(2, 1024)).astype(np.float32)
    for step, w in enumerate(values):
        weights_only(net=Linear(w)).save_checkpoint(newest := tmp_path / "checkpoints" / str(step))
    flip_a_bit_of(values[1], newest)
    as_numpy = {"net.module.w": ocp.RestoreArgs(restore_type=np.ndarray)}
    read = ocp.PyTreeCheckpointer().restore(newest / "arrays", restore_args=as_numpy)
    assert (read["net.module.w"] != values[1]).sum() == 1

    graph = weights_only(net=Linear(np.zeros(1024, jnp.bfloat16)))  # The check comes before the cast.
    with pytest.raises(ValueError, match=r"net\.module\.w has changed"):
        graph.load_checkpoint(newest)
    assert not weight(graph).any()
    graph.load_checkpoint(tmp_path, strict=True)
    assert weight(graph).tobytes() == values[0].astype(jnp.bfloat16).tobytes() and "the one before" in caplog.text


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.bool_, np.complex64])
def test_a_digest_is_the_same_sum_however_the_array_is_split(dtype):
    array = np.random.default_rng(0).integers(-2, 3, (4, 6, 2)).astype(dtype)
    words = np.frombuffer(array.tobytes(), f"<u{min(array.itemsize, 4)}").reshape(4, 6, 2, -1)

    def factor(axis, index):
        return int.from_bytes(hashlib.shake_128(bytes([axis])).digest(8 * index + 8)[-8:], "little") | 1

    expected = sum(int(word) * math.prod(map(factor, range(4), at)) for at, word in np.ndenumerate(words)) % 2**64
    for places in ([np.s_[:, :, :]], [np.s_[i : i + 2, j : j + 2, :] for i in (0, 2) for j in (0, 2, 4)]):
        assert digest((place, array[place]) for place in places) == expected


def test_saving_a_step_again_replaces_it_only_once_the_new_one_is_whole(run, monkeypatch):
    def saved_weight():
        (graph := weights_only(net=Linear())).load_checkpoint(run, strict=True)
        return weight(graph).tolist()

    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    def overwrite(graph):
        graph["net"].module.w.set_raw_value(jnp.full(3, 7.0))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(storage, "sync", full)
            graph.save_checkpoint()
        np.testing.assert_allclose(saved_weight(), descend(BATCHES[:5])[0], rtol=1e-5)
        graph.save_checkpoint()

    task = Task(steps=5, every=[(5, [lambda graph: graph.save_checkpoint(), overwrite])])
    regression().run(task, out_dir=run, save_total_limit=1)
    assert saved_weight() == [7, 7, 7] and saved_steps(run) == [5]


def test_a_run_goes_on_past_a_damaged_checkpoint_but_not_past_all(run):
    flip_a_bit(data_file(run / "checkpoints" / "4"))
    (graph := regression()).run(Task(steps=5), out_dir=run, save_steps=1, save_total_limit=1)
    np.testing.assert_allclose([line["loss"] for line in metrics(run)], descend(BATCHES[:5])[1], rtol=1e-5)
    assert saved_steps(run) == [5] and (run / "set_aside" / "4").is_dir()
    flip_a_bit(data_file(run / "checkpoints" / "5"))
    with pytest.raises(ValueError, match="none is older"):
        graph.run(Task(steps=6), out_dir=run)
    assert len(metrics(run)) == 5


def test_a_full_disk_leaves_earlier_checkpoints_whole(run, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "sync", full)
        with pytest.raises(OSError, match=r"checkpoints/5.*earlier checkpoints are whole.*No space"):
            regression().run(Task(steps=6), out_dir=run, save_steps=1, save_total_limit=1)
    assert saved_steps(run) == [3, 4]
    (graph := regression()).run(Task(steps=6), out_dir=run)
    np.testing.assert_allclose(weight(graph), descend(BATCHES)[0], rtol=1e-5)


def test_a_write_that_the_system_refuses_keeps_the_checkpoint_that_it_would_replace(tmp_path, caplog):
    weights_only(net=Linear()).save_checkpoint(tmp_path / "best")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write checkpoint.*File too large"):
            weights_only(net=Linear(np.ones(1 << 20, np.float32))).save_checkpoint(tmp_path / "best")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Traceback" not in caplog.text
    (graph := weights_only(net=Linear(0 * W0))).load_checkpoint(tmp_path / "best", strict=True)
    assert weight(graph).tolist() == W0.tolist() and [path.name for path in tmp_path.iterdir()] == ["best"]


def test_training_goes_on_during_a_save_without_changing_it(tmp_path, monkeypatch):
    """The first write doesn't touch its arrays until two more steps have donated them."""
    from orbax.checkpoint._src.serialization import serialization

    trained_on, write, waits = threading.Event(), serialization.async_serialize_from_host, []

    async def late_write(*arguments, **options):
        waits.append(trained_on.wait(30))
        return await write(*arguments, **options)

    monkeypatch.setattr(serialization, "async_serialize_from_host", late_write)
    graph = regression()
    graph.add("signal", Node(lambda n, x: float(x["loss"]) and n.step == 5 and trained_on.set()))
    graph.run(Task(steps=5), out_dir=tmp_path, save_steps=3)
    graph.load_checkpoint(tmp_path / "checkpoints" / "3")
    assert set(waits) == {True} and graph.global_counters.steps["train"] == 3
    np.testing.assert_allclose(weight(graph), descend(BATCHES[:3])[0], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_checkpoint_is_versioned_json_and_plain_orbax(run):
    as_numpy = dict.fromkeys(["net.module.w", "net.optimizer.updates"], ocp.RestoreArgs(restore_type=np.ndarray))
    arrays = ocp.PyTreeCheckpointer().restore(run / "checkpoints" / "4" / "arrays", restore_args=as_numpy)
    np.testing.assert_allclose(arrays["net.module.w"], descend(BATCHES[:4])[0], rtol=1e-5)
    orbaxs_own = {"_CHECKPOINT_METADATA", "commit_success.txt"}
    assert {path.name for path in (run / "checkpoints" / "4").iterdir()} - orbaxs_own == {"arrays", "graph.json"}
    with ocp.CheckpointManager(run / "checkpoints") as manager:
        assert manager.all_steps() == [3, 4]
        np.testing.assert_array_equal(manager.restore(4)["arrays"]["net.module.w"], arrays["net.module.w"])
    index = run / "checkpoints" / "4" / "graph.json"
    assert json.loads(index.read_text())["format"] == 2
    index.write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        regression().run(Task(steps=5), out_dir=run)


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_stored_checkpoint_still_resumes(tmp_path, fixture):
    """Each fixture is this run after 3 steps. It is never written again."""
    shutil.copytree(FIXTURES / fixture, tmp_path / "checkpoints" / "3")
    graph, steps = regression(optimizer=optax.sgd(0.1, momentum=0.5)), []
    graph.add("spy", Node(lambda n, x: steps.append(n.step)))
    graph.strict = True
    graph.run(Task(steps=5), out_dir=tmp_path)
    w, velocity = W0.astype(np.float64), 0
    for batch in BATCHES[:5]:
        velocity = 0.5 * velocity + loss_and_gradient(w, batch)[1]
        w = w - 0.1 * velocity
    assert steps == [4, 5]
    np.testing.assert_allclose(weight(graph), w, rtol=1e-5)


def test_format_1_is_checked_and_pruned_beside_format_2(tmp_path, caplog):
    def formats(steps, limit):
        graph = regression(optimizer=optax.sgd(0.1, momentum=0.5))
        graph.run(Task(steps=steps), out_dir=tmp_path, save_steps=1, save_total_limit=limit)
        return {int(p.name): json.loads((p / "graph.json").read_text())["format"] for p in folder.iterdir()}

    folder = tmp_path / "checkpoints"
    for step in "1234":
        shutil.copytree(FIXTURES / "format-1", folder / step)
    flip_a_bit(folder / "4/arrays/commit_success.txt")  # Only its checksum can tell.
    (folder / ".5.partial").mkdir()
    assert formats(4, limit=3) == {2: 1, 3: 1, 4: 2}
    assert "commit_success.txt is missing, cut short or changed" in caplog.text
    assert formats(5, limit=2) == {4: 2, 5: 2}


def test_a_lower_limit_holds_when_only_the_last_step_is_saved_again(tmp_path):
    for limit, kept in ((None, [1, 2, 3]), (2, [2, 3])):
        graph, _ = host_graph()
        graph.add("stop", Node(lambda n, x: not n.training and n.step == 1 and global_shared_events["stop"].set()))
        tasks = [Task(steps=3), Task(train=False, steps=2)]
        graph.run(tasks, out_dir=tmp_path, save_steps=1, save_total_limit=limit)
        assert saved_steps(tmp_path) == kept
