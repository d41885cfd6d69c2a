from copy import deepcopy
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
import pytest

from easydel.infra.elarge_model import DEFAULTS
from easydel.infra.elarge_model.normalizer import materialize_base_config, normalize, resolve_task
from easydel.infra.elarge_model.utils import as_map, coerce_dtype, coerce_precision, normalize_task
from easydel.infra.factory import TaskType

MODEL = {"model": {"name_or_path": "m"}}


@dataclass
class Model:
    name_or_path: str = "m"
    task: str | None = None


@dataclass
class Run:
    model: Model = field(default_factory=Model)
    trainer: dict | None = None


def test_as_map():
    assert as_map(Run()) == MODEL
    assert as_map(MappingProxyType({"a": None})) == {"a": None}
    assert as_map(MODEL)["model"] is not MODEL["model"]
    for wrong in ([1], "text", Run):
        with pytest.raises(TypeError):
            as_map(wrong)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (None, "float32"),
        ("bf16", "bfloat16"),
        ("FP16", "float16"),
        ("fp8", "float8_e5m2"),
        ("fp8_e4m3", "float8_e4m3"),
        ("float8_e4m3fn", "float8_e4m3fn"),
        ("int8", "int8"),
        (np.float16, "float16"),
        (np.dtype("float64"), "float64"),
    ],
)
def test_coerce_dtype(given, name):
    assert repr(coerce_dtype(given)) in (f"dtype('{name}')", f"dtype({name})")


@pytest.mark.parametrize("wrong", ["bf61", "f8", "", "a,(", 16, dict])
def test_unknown_dtypes_are_refused(wrong):
    with pytest.raises(ValueError, match="Unknown dtype"):
        coerce_dtype(wrong)


def test_jax_objects():
    import jax

    precision = jax.lax.Precision
    assert coerce_dtype(jax.numpy.bfloat16) == coerce_dtype("bf16") == jax.numpy.bfloat16
    given = (None, "HIGH", "fastest", "highest", precision.HIGH)
    expected = (None, precision.HIGH, precision.DEFAULT, precision.HIGHEST, precision.HIGH)
    assert tuple(map(coerce_precision, given)) == expected
    with pytest.raises(ValueError, match="highest"):
        coerce_precision("higest")
    loader = normalize(MODEL | {"loader": {"dtype": jax.numpy.bfloat16, "precision": precision.HIGH}})["loader"]
    assert loader == {"dtype": "bfloat16", "param_dtype": "fp32", "precision": "high"}


def test_normalize_task():
    for task in TaskType:
        assert {normalize_task(text) for text in (task, task.name, task.value, task.value.upper())} == {task}
    short = {"LM": "CAUSAL_LM", "causal-lm": "CAUSAL_LM", "seq2seq": "SEQUENCE_TO_SEQUENCE", "base": "BASE_MODULE"}
    short |= {"speech_seq2seq": "SPEECH_SEQUENCE_TO_SEQUENCE", "seq_cls": "SEQUENCE_CLASSIFICATION"}
    assert {text: normalize_task(text).name for text in short} == short
    assert normalize_task("poetry") is normalize_task(None) is None
    assert resolve_task({"model": {"name_or_path": "m", "task": "seq2seq"}}) is TaskType.SEQUENCE_TO_SEQUENCE


def test_normalize_fills_defaults_and_keeps_unknown_keys():
    before = deepcopy(DEFAULTS)
    config = normalize(MODEL | {"mine": {"a": 1}, "loader": None})
    assert config["loader"] == {"dtype": "bf16", "param_dtype": "fp32"}
    assert config["sharding"] == {"axis_dims": (1, -1, 1, 1, 1), "axis_names": ("dp", "fsdp", "ep", "tp", "sp")}
    assert config["mine"] == {"a": 1}
    config["base_config"]["values"]["x"] = config["sharding"]["y"] = 1
    assert before == DEFAULTS
    assert normalize(Run()) == normalize({"config": MODEL}) == normalize(MODEL)


@pytest.mark.parametrize("config", [{}, {"model": None}, {"model": "m"}, {"model": {"name_or_path": ""}}])
def test_normalize_needs_a_model(config):
    with pytest.raises(ValueError, match=r"model\.name_or_path"):
        normalize(config)


def test_the_serving_length_is_inferred_and_fills_both_lengths():
    values = {"freq_max_position_embeddings": 64}
    assert normalize(MODEL | {"base_config": {"values": values}})["esurge"]["max_model_len"] == 64
    values["mask_max_position_embeddings"] = 32
    assert normalize(MODEL | {"base_config": {"values": values}})["esurge"]["max_model_len"] == 32
    base = materialize_base_config(MODEL | {"esurge": {"max_model_len": 16}})
    assert base["freq_max_position_embeddings"] == base["mask_max_position_embeddings"] == 16


def test_materialize_base_config():
    config = MODEL | {
        "sharding": {"partition_axis": {"embed": "tp"}},
        "platform": {"platform": "Pallas", "backend": "tpu"},
        "quantization": {"model": {"dtype": "nf4", "group_size": 32}},
        "base_config": {"values": {"attn_dtype": "fp32", "backend": "cpu"}},
    }
    expected = {
        "attn_dtype": "float32",
        "kvdtype": "bfloat16",
        "partition_axis": {"embed": "tp"},
        "platform": "pallas",
        "backend": "cpu",
        "quantization": {"model": "nf4", "block_size": 32},
    }
    assert materialize_base_config(config) == expected
    assert materialize_base_config(config, "sections") == expected | {"attn_dtype": "bfloat16", "backend": "tpu"}
    with pytest.raises(ValueError, match="prefer"):
        materialize_base_config(config, "section")
