from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from easydel.infra.elarge_model import (
    ConfigError,
    deep_merge,
    load_elm_config,
    normalize,
    prune_nones,
    resolve_config,
    save_elm_config,
)
from easydel.infra.elarge_model.schema.registry import catalog
from easydel.infra.etils import EasyDeLOptimizers, EasyDeLSchedulers
from easydel.infra.factory import TaskType

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=HealthCheck)

# Text that some reader of JSON, YAML or TOML takes for something else.
TRAPS = (
    "1e5",
    "007",
    "no",
    "null",
    "~",
    "",
    "1.10",
    "2024-01-01",
    "a: b",
    "// c",
    "#",
    "<<",
    "\\",
    "\r\n",
    "\x85",
    "é",
)
texts = st.sampled_from(TRAPS) | st.text("ab1e.-: '\"\n\t\x7f😀", max_size=5)
scalars = st.booleans() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False) | texts


def trees(leaves, keys):
    nested = st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8
    )
    return st.dictionaries(keys, nested, max_size=3)


mappings = trees(st.none() | st.integers(0, 3), st.sampled_from("abc"))
configs = st.fixed_dictionaries(
    {
        "model": st.fixed_dictionaries(
            {"name_or_path": texts.filter(bool) | st.just(Path("a/b"))},
            optional={"task": st.sampled_from(TaskType), "extra_kwargs": trees(scalars, texts)},
        )
    },
    optional={
        "loader": st.fixed_dictionaries({"dtype": st.sampled_from(["BF16", np.float16, np.dtype("float32")])}),
        "sharding": st.fixed_dictionaries({"axis_dims": st.tuples(*[st.integers(-1, 8)] * 5)}),
        "base_config": st.just({"values": {"mask_max_position_embeddings": 8}}),
        "mixture": st.fixed_dictionaries(
            {"informs": st.lists(st.fixed_dictionaries({"data_files": texts}), max_size=2)}
        ),
        "trainer": st.fixed_dictionaries(
            {"learning_rate": st.floats(0, 1)},
            optional={"optimizer": st.sampled_from(EasyDeLOptimizers), "scheduler": st.sampled_from(EasyDeLSchedulers)},
        ),
        "mine": trees(scalars, texts),
    },
)


def leaves(value, path=()):
    if isinstance(value, dict) and value:
        return {leaf: item for key in value for leaf, item in leaves(value[key], (*path, key)).items()}
    return {path: value}


def containers(value):
    if not isinstance(value, dict | list):
        return set()
    return {id(value)}.union(*map(containers, value.values() if isinstance(value, dict) else value))


@seeded
@given(mappings, mappings)
def test_deep_merge(base, overlay):
    before = deepcopy((base, overlay))
    merged = deep_merge(base, overlay)
    winners = {path: value for path, value in leaves(overlay).items() if value != {}}
    assert winners.items() <= leaves(merged).items()
    for path, value in leaves(base).items():
        if not any(path[: len(other)] == other[: len(path)] for other in leaves(overlay)):
            assert leaves(merged)[path] == value
    assert leaves(merged).keys() <= leaves(base).keys() | leaves(overlay).keys()
    assert deep_merge(merged, overlay) == deep_merge({}, merged) == deep_merge(merged, {}) == merged
    assert (base, overlay) == before
    assert not containers(merged) & (containers(base) | containers(overlay))


@seeded
@given(mappings)
def test_prune_nones(tree):
    def assert_pruned(result, source):
        if isinstance(source, dict):
            assert list(result) == [key for key in source if source[key] is not None]
            pairs = [(result[key], source[key]) for key in result]
        elif isinstance(source, list | tuple):
            assert type(result) is type(source)
            pairs = zip(result, source, strict=True)
        else:
            assert result == source
            return
        for pair in pairs:
            assert_pruned(*pair)

    before = deepcopy(tree)
    assert_pruned(prune_nones((tree, None)), (tree, None))
    assert tree == before
    assert not containers(prune_nones(tree)) & containers(tree)


@seeded
@given(configs)
def test_normalize(config):
    before = deepcopy(config)
    result = normalize(config)
    assert normalize(result) == result
    assert leaves(config).keys() <= leaves(result).keys()
    assert result.get("mine") == config.get("mine")
    assert result.get("trainer") == config.get("trainer")
    assert config == before
    assert not containers(result) & containers(config)


@pytest.mark.parametrize("suffix", ["json", "yaml", "toml"])
@seeded
@given(config=configs)
def test_save_then_load(tmp_path, suffix, config):
    save_elm_config(config, tmp_path / f"run.{suffix}")
    assert load_elm_config(tmp_path / f"run.{suffix}") == normalize(config)


@pytest.mark.parametrize("value", [None, True, -1, 2, 0.5, "", "x", [], [None], [[1]], {}, {"x": 1}, [{"x": [1]}], len])
def test_any_value_under_any_key_resolves_or_is_refused(value):
    for path in catalog():
        config = value
        for name in reversed(path.split(".")):
            config = {name: config}
        try:
            resolved = resolve_config(deep_merge({"model": {"name_or_path": "m"}}, config))
        except ConfigError as error:
            assert all(problem.path for problem in error.problems)
        else:
            assert resolve_config(resolved) == resolved
