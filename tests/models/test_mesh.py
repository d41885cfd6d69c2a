"""Models on a mesh. The checks run in one child process, which has eight virtual devices."""

import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel.modules import build_mesh, load_model
from tests.models import test_long_rows as long_rows
from tests.models import test_shared_prefixes as shared
from tests.models import tiny
from tests.models.devices import run_on_eight

pytestmark = pytest.mark.heavy
PROMPT = [3, 9, 27, 7, 21]


def axes(**sizes):
    return {"axis_names": tuple(sizes), "axis_dims": tuple(sizes.values())}


def slices_are_the_outer_part_of_an_axis(folder):
    mesh = build_mesh(axes(dp=1, fsdp=2, tp=-1) | {"dcn_axis_dims": (1, 1, 2)})
    assert [[device.id for device in row] for row in mesh.devices[0]] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    with pytest.raises(ValueError, match="can't split 8 devices"):
        build_mesh(axes(dp=-1) | {"dcn_axis_dims": (3,)})


def a_device_holds_an_eighth(folder):
    for options in ({}, {"from_scratch": True, "hidden_size": 20, "head_dim": 4, "vocab_size": 40}):
        weights = jax.tree.leaves(nnx.state(load_model(folder, sharding=axes(fsdp=8), **options), nnx.Param))
        assert sum(w.addressable_shards[0].data.size for w in weights) <= 0.15 * sum(w.size for w in weights)


def partition_axis_overrides_the_defaults(folder):
    def shard(**overrides):
        model = load_model(folder, abstract=True, sharding=axes(fsdp=2, tp=4) | {"partition_axis": overrides})
        kernel = model.model.layers.runs[0].mlp.up_proj.kernel.get_value()
        return kernel.sharding.shard_shape(kernel.shape)

    assert shard() == (2, 8, 6)
    assert shard(embed=None) == (2, 16, 6)
    assert shard(hidden_state_axis=["fsdp", "tp"], mlp=None) == (2, 2, 24)


def one_prompt_and_an_export_with_sizes_that_do_not_divide(folder):
    model = load_model(folder, sharding=axes(fsdp=2, tp=4))
    assert model.generate([PROMPT], max_new_tokens=8)[0, 5:].tolist() == tiny.greedy(PROMPT, 8)
    model.save_pretrained(folder / "export")
    np.testing.assert_equal(load_file(folder / "export" / "model.safetensors"), tiny.WEIGHTS)


def experts_match_one_device(folder, sizes=(("ep", 2), ("tp", 2), ("sp", 2)), model_type="gpt_oss"):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 4, "sliding_window": 3}
    tiny.save(folder / "experts", model_type=model_type, initializer_range=0.3, **settings)
    ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (4, 8))
    segments = np.array([[1, 1, 1, 2, 2, 2, 2, 0]] * 4)

    def run(sharding):
        model = load_model(folder / "experts", from_scratch=True, sharding=sharding)
        graph, weights, rest = nnx.split(model, nnx.Param, ...)

        def loss(weights):
            logits, aux_loss = nnx.merge(graph, weights, rest)(ids, segment_ids=segments)
            return (logits[:, :-1] ** 2).mean() + aux_loss

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(weights))

    for sharded, alone in zip(run(axes(**dict(sizes))), run(None), strict=True):
        np.testing.assert_allclose(sharded, alone, atol=1e-5)


def chunks_and_ring_attention_match_one_device(folder):
    expected, _ = long_rows.gradients(folder / "long", {}, **long_rows.EXPERTS)
    values = long_rows.RECOMPUTED | {"attn_mechanism": "ring"}
    with mock.patch.object(long_rows.chunks, "LONGEST", 4):
        found, program = long_rows.gradients(folder / "long", values, axes(ep=2, tp=2, sp=2), **long_rows.EXPERTS)
    long_rows.assert_same(found, expected)
    assert "ppermute" in program


def shared_prefixes_stay_on_their_devices(folder):
    model = shared.build(folder / "shared", "mixtral", sharding=axes(dp=2, tp=4))
    shared.assert_same_as_plain(model, groups=2)
    model = shared.build(folder / "shared", "llama", sharding=axes(dp=8))
    rows = {key: np.tile(rows, (4, 1)) for key, rows in shared.ROWS.items()}
    rows = jax.device_put(
        rows | shared.shared_prefixes(**rows, width=24, groups=8), jax.NamedSharding(model.mesh, jax.P("dp"))
    )
    program = jax.jit(lambda model, rows: model.features(**rows).hidden).lower(model, rows).compile().as_text()
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", program)
    assert not shared.build(folder / "shared", "llama", sharding=axes(dp=4, sp=2)).shares_prefixes(12)


def experts_on_every_axis(folder):
    for sizes in ({"dp": 8}, {"fsdp": 8}, {"ep": 8}, {"tp": 8}, {"sp": 8}, {"fsdp": 2, "ep": 4}):
        experts_match_one_device(folder, sizes, "mixtral")
    sharded, alone = (load_model(folder / "experts", from_scratch=True, sharding=s) for s in (axes(ep=4, tp=2), None))
    for prompts in ([PROMPT], [PROMPT, PROMPT[::-1]] * 2):
        assert (sharded.generate(prompts) == alone.generate(prompts)).all()


QUICK = [
    slices_are_the_outer_part_of_an_axis,
    a_device_holds_an_eighth,
    partition_axis_overrides_the_defaults,
    one_prompt_and_an_export_with_sizes_that_do_not_divide,
    experts_match_one_device,
    chunks_and_ring_attention_match_one_device,
]


SLOW = [experts_on_every_axis, shared_prefixes_stay_on_their_devices]


@pytest.mark.parametrize("checks", [QUICK, *(pytest.param([check], marks=pytest.mark.slow) for check in SLOW)])
def test_on_eight_devices(checks):
    run_on_eight("tests.models.test_mesh", *(check.__name__ for check in checks), optimized=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            globals()[name](tiny.save(Path(scratch)))
