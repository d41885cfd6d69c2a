"""`eLargeModel` as a config. tests/trainers/test_elarge_model.py builds and runs one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from easydel.infra.elarge_model import ConfigError, eLargeModel
from easydel.infra.factory import TaskType


def chained():
    return (
        eLargeModel.from_pretrained("a/student", task="lm", loader={"token": "secret"}, model={"revision": "v1"})
        .set_teacher_model(Path("teacher"))
        .set_dtype("fp32")
        .set_sharding((2, -1), ("dp", "fsdp"))
        .set_quantization("nf4", group_size=32)
        .set_esurge(512, page_size=16)
        .set_mixture([{"data_files": "a.jsonl"}], eval_fraction=4)
        .add_dataset("b.csv", "csv", "body", "train[:9]", weight=2)
        .add_dataset("owner/set", dataset_type="owner/set")
        .set_eval(max_new_tokens=8, limit=5)
        .set_trainer("distillation", max_training_steps=3, lora={"rank": 4})
        .set_trainer(max_steps=10, lora={"alpha": 8}, clip_grad=None)
    )


def test_setters_write_the_keys_that_a_file_would(write):
    elm = chained()
    elm.validate()
    elm.to_yaml("out/run.yaml")
    elm.to_json("run.json")
    saved = yaml.safe_load(Path("out/run.yaml").read_text())
    assert saved == json.loads(Path("run.json").read_text()) and "secret" not in str(saved)
    assert (saved["model"]["revision"], saved["teacher_model"]) == ("v1", {"name_or_path": "teacher"})
    assert saved["loader"] == {"dtype": "fp32", "param_dtype": "fp32"}
    assert saved["sharding"] == {"axis_dims": [2, -1], "axis_names": ["dp", "fsdp"]}
    assert (saved["quantization"], saved["eval"]) == (
        {"model": "nf4", "block_size": 32},
        {"max_new_tokens": 8, "limit": 5},
    )
    assert [saved["esurge"][key] for key in ("max_model_len", "page_size", "max_num_seqs")] == [512, 16, 32]
    assert saved["mixture"]["informs"] == [
        {"data_files": "a.jsonl"},
        {"data_files": "b.csv", "type": "csv", "content_field": "body", "split": "train[:9]", "weight": 2},
        {"type": "owner/set"},
    ]
    lora = {"rank": 4, "alpha": 8}
    assert saved["trainer"] == {
        "trainer_type": "distillation",
        "max_training_steps": 10,
        "lora": lora,
        "clip_grad": None,
    }
    del elm.config["loader"]["token"]
    for again in eLargeModel.from_yaml("out/run.yaml"), eLargeModel.from_json(Path("run.json")), eLargeModel(saved):
        assert again.to_dict() == elm.to_dict()


def test_reading():
    elm = chained()
    assert (elm.model_name, elm.teacher_model_name, elm.reference_model_name) == ("a/student", "teacher", None)
    assert elm.task is TaskType.CAUSAL_LM and elm.build_reward_model() is None
    assert elm.set_reference_model("r").set_model("b").reference_model_name == "r"
    assert repr(elm) == "eLargeModel(model='b', trainer='distillation', dtype='fp32')"
    trainer = elm.get_trainer_config()
    assert [trainer[key] for key in ("max_training_steps", "temperature", "optimizer")] == [10, 2.0, "adamw"]
    elm.to_dict()["trainer"]["lora"]["rank"] = 99
    assert elm.config["trainer"]["lora"]["rank"] == 4
    assert elm.set_dtype("fp8").config["loader"]["param_dtype"] == "bf16"


def test_the_mapping_that_it_was_made_from_stays_as_it_is():
    given = {"config": {"model": {"name_or_path": "m"}, "mixture": {"informs": [{"data_files": "a.txt"}]}}}
    before = json.dumps(given)
    eLargeModel(given).add_dataset("b.txt").update_config({"model": {"revision": "v2"}}).config["model"].clear()
    assert json.dumps(given) == before


def test_mistakes_are_named(write):
    elm = eLargeModel.from_pretrained("m")
    with pytest.raises(ValueError, match="Unknown dtype 'fp33'"):
        elm.set_dtype("fp33")
    with pytest.raises(ValueError, match=r"would be read as JSON; end its name with \.yaml"):
        elm.to_yaml("run.json")
    with pytest.raises(ValueError, match="a file can't hold the Python object"):
        elm.set_trainer("grpo", reward_funcs=[lambda completions: []]).to_json("run.json")
    assert not Path("run.json").exists()
    with pytest.raises(ConfigError, match="did you mean 'learning_rate'"):
        elm.set_trainer(learning_rat=1e-3).validate()
    with pytest.raises(ConfigError, match="name_or_path: is required"):
        eLargeModel({})


def test_jax_is_not_imported_and_a_missing_package_is_named(tmp_path):
    script = """
import sys
from easydel.infra.elarge_model import eLargeModel
elm = eLargeModel.from_pretrained("m").set_dtype("fp32").add_dataset("chats.jsonl").set_trainer("sft", max_steps=10)
elm.validate(); elm.to_yaml("run.yaml"); elm.get_trainer_config()
assert "jax" not in sys.modules
sys.modules["easydel.trainers"] = None
elm.train()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.endswith("needs the easydel-trainers package, which is not installed\n")
