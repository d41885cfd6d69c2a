import json
import os
import tomllib
from pathlib import Path

import fsspec
import pytest
import yaml

from easydel.infra.elarge_model import ConfigError, load_elm_config, resolve_config, save_elm_config
from easydel.infra.etils import EasyDeLOptimizers
from easydel.infra.etils.text import SAMPLE_BYTES, detect_encoding

MODEL = {"model": {"name_or_path": "m"}}
NAMED = "model: {name_or_path: m}\n"
SAMPLES = {
    "run.yaml": """\
# A comment
model:
  name_or_path: café//#1
mixture:
  informs:
    - data_files: a.jsonl
    - data_files: b.jsonl
      wieght: 2
trainer:
  optimizer: AdamW
  learning_rate: 1e-4
""",
    "run.json": """\
{ // A comment
  "model": { /* over
    two lines */ "name_or_path": "café//#1",},
  "mixture": {
    "informs": [
      {"data_files": "a.jsonl"},
      {"data_files": "b.jsonl",
       "wieght": 2},],
  },
  "trainer": {"optimizer": "ADAMW", "learning_rate": 1e-4},
}""",
    "run.toml": """\
# A comment
model.name_or_path = "café//#1"

[[mixture.informs]]
data_files = "a.jsonl"
[[mixture.informs]]
data_files = "b.jsonl"
wieght = 2
[trainer]
optimizer = "adamw"
learning_rate = 1e-4
""",
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(write, name, encoding, line_end):
    write(name, SAMPLES[name].replace("\n", line_end).encode(encoding))
    config = load_elm_config(name)
    assert config["model"] == {"name_or_path": "café//#1"}
    assert config["mixture"] == {"informs": [{"data_files": "a.jsonl"}, {"data_files": "b.jsonl", "wieght": 2}]}
    assert config["trainer"] == {"optimizer": "adamw", "learning_rate": 0.0001}
    with pytest.raises(ConfigError) as raised:
        resolve_config(name)
    assert str(raised.value) == f"{name}:8: mixture.informs[1].wieght: unknown key; did you mean 'weight'?"


@pytest.mark.parametrize("name", SAMPLES)
def test_the_syntax_is_recognised_with_no_suffix(write, name):
    assert load_elm_config(write("run.txt", SAMPLES[name])) == load_elm_config(write(name.upper(), SAMPLES[name]))


@pytest.mark.parametrize("name", ["1e5", "007", "1.10", "no", "2024-01-01", "12:30", "true"])
def test_the_schema_decides_what_a_bare_scalar_is(write, name):
    path = write("run.yaml", f"model: {{name_or_path: {name}}}\nmixture: {{informs: [data_files: [{name}]]}}")
    config = resolve_config(path, [f"trainer.save_directory={name}"])
    assert config["model"]["name_or_path"] == config["trainer"]["save_directory"] == name
    assert config["mixture"]["informs"][0]["data_files"] == [name]


def test_numbers_and_booleans(write):
    text = "trainer: {max_steps: 1e3, weight_decay: 1, keep_best: yes, save_steps: '1_000', learning_rate: '2E-5'}"
    trainer = load_elm_config(write("run.yaml", NAMED + text))["trainer"]
    assert list(map(repr, trainer.values())) == ["1000", "1.0", "True", "1000", "2e-05"]


def test_anchors_and_merge_keys(write):
    config = load_elm_config(
        write("a.yaml", "model: &m {name_or_path: m, revision: a}\nteacher: {revision: b, <<: *m}")
    )
    assert config["teacher_model"] == {"name_or_path": "m", "revision": "b"}


def test_rows_written_in_the_file(write):
    config = resolve_config(write("a.yaml", NAMED + "mixture: {informs: [data_files: [{text: hi, label: 1}]]}"))
    assert json.dumps(config["mixture"]["informs"][0]["data_files"]) == '[{"text": "hi", "label": 1}]'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "model:\n  name_or_path: a\n  name_or_path: b", r"a.yaml:3: model.name_or_path: repeated .* line 2"),
        ("a.json", '{"model": {},\n"model": {}}', "a.json:2: model: repeated key"),
        ("a.toml", "[model]\ntask = 'a'\ntask = 'b'\n", "a.toml:3: .*repeated key task"),
        ("a.yaml", NAMED + "config:\n  model: {}", "both inside and beside"),
        ("a.yaml", "model:\n\tname_or_path: a", "a.yaml:2: .*not tabs"),
        ("a.json", '{"a": 1\n"b": 2}', "a.json:2: .*expected ','"),
        ("a.json", '{"a": "C:\\models"}', "a.json:1: invalid JSON"),
        ("a.json", '{"a": [1, ', "end of the file"),
        ("a.json", "{} {}", "expected the end of the file"),
        ("a.toml", "a = \n", "a.toml:1: invalid TOML"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "tag .* is not supported"),
        ("a.yaml", NAMED + "---\n" + NAMED, "a.yaml:2: a second YAML document"),
        ("a.yaml", "# nothing\n", "empty"),
        ("a.yaml", "- a", "no mapping"),
        ("a.yaml", "trainer: {}", "a.yaml: model.name_or_path: is required"),
        ("a.yaml", b"\x81\x8d\xff", "not text"),
        ("a.yaml", "a: &a [*a]", "alias"),
    ],
)
def test_malformed_files(write, name, content, message):
    with pytest.raises(ConfigError, match=message):
        load_elm_config(write(name, content))


OVERSIZED = {
    "big.yaml": "#" * 2**20 + "\n",
    "deep.json": "[" * 100_000,
    "deep.yaml": "a: " + "[" * 100_000,
    "deep.toml": "a = " + "[" * 100_000,
    "dotted.toml": "a" + ".a" * 100_000 + " = 1",
    "laughs.yaml": "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    "merges.yaml": "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    "chain.yaml": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
    "text.yaml": f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]",
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_limits(write, name):
    with pytest.raises(ConfigError, match="limit"):
        load_elm_config(write(name, OVERSIZED[name]))


def test_a_mapping_that_contains_itself_is_refused():
    loop = {}
    loop["loop"] = loop
    with pytest.raises(ValueError, match="contains itself"):
        resolve_config(MODEL | loop)


def test_extends_layers_files_relative_to_each_other(write):
    write("base/model.json", '{"config": {"model": {"name_or_path": "m"}, "trainer": {"seed": 1, "max_steps": 5}}}')
    write("base/fast.toml", 'extends = "model.json"\n[trainer]\nseed = 2\nscheduler = "linear"\nlora = {rank = 4}')
    write("runs/a.yaml", "extends: [../base/fast.toml]\ntrainer: {lr_scheduler_type: cosine, lora: null}")
    config = load_elm_config("runs/a.yaml")
    assert config["trainer"] == {"seed": 2, "max_training_steps": 5, "scheduler": "cosine", "lora": None}
    assert "extends" not in config
    assert resolve_config({"extends": Path("runs/a.yaml")})["trainer"]["seed"] == 2


def test_a_problem_is_placed_in_the_file_that_has_it(write):
    write("base.yaml", NAMED + "trainer:\n  max_steps: 0\n  seed: -1")
    with pytest.raises(ConfigError) as raised:
        resolve_config(write("run.yaml", "extends: base.yaml\ntrainer: {seed: -2}"), ["trainer.log_steps=0"])
    assert [problem.origin for problem in raised.value.problems] == ["base.yaml:3", "override", "run.yaml:2"]


def test_extends_reports_cycles_and_missing_files(write):
    write("b.yaml", "extends: ./a.yaml")
    with pytest.raises(ConfigError, match=r"b.yaml:1: extends: .*cycle: a.yaml -> b.yaml -> \./a.yaml"):
        load_elm_config(write("a.yaml", "extends: b.yaml"))
    with pytest.raises(ConfigError, match=r"c.yaml:1: extends: can't read gone.yaml"):
        load_elm_config(write("c.yaml", "extends: gone.yaml"))
    for level in range(8):
        write(f"{level}.yaml", f"extends: [{level + 1}.yaml, {level + 1}.yaml]" if level < 7 else NAMED)
    with pytest.raises(ConfigError, match="limit of 32 files"):
        load_elm_config("0.yaml")


@pytest.mark.parametrize(("suffix", "loads"), [("json", json.loads), ("yaml", yaml.safe_load), ("toml", tomllib.loads)])
def test_saved_files_suit_other_readers_and_hold_no_token(tmp_path, suffix, loads):
    config = {
        "model": {"name_or_path": Path("a/b"), "extra_kwargs": {"use_auth_token": "secret", "pad_token": "<p>"}},
        "loader": {"token": "secret"},
        "trainer": {"optimizer": EasyDeLOptimizers.LION, "learning_rate": 1e-5},
    }
    save_elm_config(config, path := tmp_path / "new" / f"run.{suffix}")
    assert loads(path.read_text()) == {
        "model": {"name_or_path": "a/b", "extra_kwargs": {"pad_token": "<p>"}},
        "loader": {},
        "trainer": {"optimizer": "lion", "learning_rate": 1e-5},
    }
    assert config["loader"] == {"token": "secret"}


@pytest.mark.parametrize("suffix", ["json", "yaml", "toml"])
def test_a_resolved_config_survives_saving_with_keys_switched_off(tmp_path, suffix):
    off = "clip_grad", "save_interval_minutes"
    overrides = [*(f"trainer.{name}=null" for name in off), "trainer.lora.r=4", "mixture.informs.0.data_files=a"]
    save_elm_config(config := resolve_config(MODEL, overrides), tmp_path / f"run.{suffix}")
    loaded = resolve_config(tmp_path / f"run.{suffix}")
    for name in off:
        assert not loaded["trainer"].pop(name) and config["trainer"].pop(name) is None
    assert loaded == config


def test_a_failed_save_leaves_the_old_file(write, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    write("run.json", "old")
    with pytest.raises(ValueError, match=r"trainer.reward_funcs\[0\]"):
        save_elm_config(MODEL | {"trainer": {"reward_funcs": [len]}}, "run.json")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_elm_config(MODEL, "run.json")
    assert os.listdir() == ["run.json"] and Path("run.json").read_text() == "old"


def test_saving_keeps_links_and_permissions(write):
    os.chmod(write("real.json", "old"), 0o640)
    os.symlink("real.json", "link.json")
    save_elm_config(MODEL, "link.json")
    assert json.loads(Path("real.json").read_text()) == MODEL
    assert os.stat("real.json").st_mode & 0o777 == 0o640


def test_saving_replaces_nothing_but_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save_elm_config(MODEL, pipe)
        assert pipe.is_fifo() and json.load(reader) == MODEL
    with pytest.raises(IsADirectoryError) as raised:
        save_elm_config(MODEL, tmp_path)
    assert raised.value.filename == str(tmp_path)


def test_path_objects_without_fspath():
    class Blob:
        def read_text(self):
            return self.text

        def write_text(self, text):
            self.text = text

    save_elm_config(MODEL, blob := Blob())
    assert load_elm_config(blob)["model"] == MODEL["model"]


def test_urls():
    save_elm_config(MODEL, "memory://bucket/base.yaml")
    fsspec.filesystem("memory").pipe_file("bucket/runs/a.yaml", b"extends: ../base.yaml")
    assert load_elm_config("memory://bucket/runs/a.yaml")["model"] == MODEL["model"]
    with pytest.raises(FileNotFoundError, match="memory://bucket/gone"):
        load_elm_config("memory://bucket/gone.yaml")
    with pytest.raises(ValueError, match="gs:// or s3://"):
        load_elm_config("nowhere://run.yaml")


def test_a_guessed_encoding_is_named_with_a_line_as_read(write, caplog):
    text = "# run\nmodel: {name_or_path: café}\n"
    load_elm_config(write("utf8.yaml", text))
    load_elm_config(write("marked.yaml", text.encode("utf-8-sig")))
    load_elm_config(write("windows.yaml", text.encode("cp1252")))
    assert caplog.messages == [
        "windows.yaml is read as cp1252, in which line 2 has 'model: {name_or_path: café}'. "
        "If that is wrong, save it as UTF-8."
    ]


@pytest.mark.parametrize("start", [b"page one\n" * 999 + b"\x0c", b"x" * (SAMPLE_BYTES - 2)], ids=["form feed", "cut"])
def test_utf8_is_recognised_from_an_awkward_sample(start, caplog):
    raw = start + b"\n" * (SAMPLE_BYTES * start.endswith(b"\x0c")) + "中文".encode()
    assert raw.decode(detect_encoding(raw[:SAMPLE_BYTES], "a.txt")).endswith("中文")
    assert not caplog.messages


def test_json_keeps_what_only_looks_like_a_comment_and_knows_each_line(write):
    text = """{"model": {"name_or_path": "a,] /* \\" # b", "extra_kwargs": {"x": [[], {"y": [1, null,],}, "{"]}}, # c
  "trainer": {"sample_prompts": ["a", /* ", */
     2, // last
  ]}}"""
    assert load_elm_config(write("a.json", text))["model"] == {
        "name_or_path": 'a,] /* " # b',
        "extra_kwargs": {"x": [[], {"y": [1, None]}, "{"]},
    }
    with pytest.raises(ConfigError, match=r"^a.json:3: trainer.sample_prompts\[1\]: expected text"):
        resolve_config("a.json")
