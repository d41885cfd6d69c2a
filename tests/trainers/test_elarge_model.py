"""What `eLargeModel` builds and runs, and the actions of `easydel run`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import yaml

from easydel.inference import SamplingParams
from easydel.infra.elarge_model import eLargeModel
from easydel.modules import load_model
from easydel.trainers.cli.actions import run
from tests.trainers import tiny

IDS = np.array([[5, 6, 7, 8]])


@pytest.fixture
def harness(monkeypatch):
    """In place of lm-eval, which tests/parity runs."""
    fake = SimpleNamespace(check=Mock(), evaluate=Mock(return_value={"sums": {"acc,none": 0.5}}))
    monkeypatch.setitem(sys.modules, "easydel.inference.harness", fake)
    monkeypatch.setitem(vars(sys.modules["easydel.inference"]), "harness", fake)
    return fake


def test_what_is_built_is_kept_until_its_sections_change(llama):
    elm = eLargeModel.from_pretrained(llama).set_dtype("fp32").set_teacher_model(llama)
    model, teacher = elm.build_model(), elm.build_teacher_model()
    np.testing.assert_array_equal(teacher.lm_head.kernel[...], load_model(llama).lm_head.kernel[...])
    assert elm.set_trainer(learning_rate=0.1).build_model() is model is not teacher is elm.build_teacher_model()
    assert elm.build_tokenizer().decode(elm.build_tokenizer().encode("hi")) == "hi"
    assert (narrow := elm.set_dtype("bf16").build_model()).lm_head.kernel.dtype == "bfloat16"
    elm.clear_cache()
    assert elm.build_model() is not narrow


def test_the_data_set_is_the_rows_of_every_source(tmp_path):
    elm = eLargeModel.from_pretrained("m")
    assert elm.build_dataset() is None
    (tmp_path / "a.jsonl").write_text('{"Body": "one"}\n{"Body"\n')
    elm.add_dataset(tmp_path / "a.jsonl", format_fields={"Body": "text"})
    elm.add_dataset(pd.DataFrame({"Text": ["two", "three"]}), split="train[1:]")
    with pytest.raises(ValueError, match="line 2"):
        elm.build_dataset()
    assert elm.set_mixture(skip_broken_rows=True).build_dataset() == [{"text": "one"}, {"Text": "three"}]


@pytest.mark.heavy
def test_after_training_it_stands_for_the_trained_model(tmp_path, llama, harness):
    config = tiny.config(tmp_path, llama, rows=[], esurge={"max_model_len": 32, "max_num_seqs": 1})
    elm = eLargeModel(config).set_eval(num_fewshot=3)
    start = elm.build_model()
    start.lm_head.kernel.set_value(start.lm_head.kernel[...] * 0)
    result = elm.train(pd.DataFrame(tiny.chats()), tiny.chats(3))
    assert result.history[0]["eval_loss"] == pytest.approx(np.log(tiny.LLAMA["vocab_size"]))
    assert elm.train(tiny.chats(), tiny.chats(3)).history == result.history

    exported = load_model(result.folder / "export")
    greedy = exported.generate(IDS, max_new_tokens=4, use_model_defaults=False, eos_token_id=[])[0, 4:].tolist()
    for kept in True, False:
        assert elm.eval("sums") == {"sums": {"acc,none": 0.5}}
        (settings, tasks), options = harness.evaluate.call_args
        assert (settings.model.name_or_path, tasks, options["num_fewshot"]) == (
            str(result.folder / "export"),
            ["sums"],
            3,
        )
        assert (options["model"] is not None) == kept
        reply = elm.build_esurge().generate(IDS.tolist(), SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
        assert list(reply[0].outputs[0].token_ids) == greedy
        np.testing.assert_array_equal(elm.build_model().lm_head.kernel[...], exported.lm_head.kernel[...])
        elm.clear_cache()
    np.testing.assert_array_equal(
        elm.set_model(llama).build_model().lm_head.kernel[...], load_model(llama).lm_head.kernel[...]
    )


@pytest.mark.slow
def test_a_quantized_model_that_was_trained_is_loaded_again_as_it_was(tmp_path, llama):
    trainer = {"lora": {"rank": 2}, "max_training_steps": 2}
    elm = eLargeModel(tiny.config(tmp_path, llama, trainer=trainer)).set_quantization("nf4")
    trained = elm.train().model
    elm.clear_cache()
    again = elm.build_model()
    assert again is not trained
    np.testing.assert_allclose(again(IDS).logits, trained(IDS).logits, atol=1e-5)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actions = "[print, {to_json: out/a.json}, {save_yaml: {path: a.yaml}}, validate]"
    Path("run.yaml").write_text(f"# Mine\nmodel: {{name_or_path: m}}\nloader: {{token: secret}}\nactions: {actions}")
    return "run.yaml"


def test_actions_print_and_copy_the_config(config, capsys):
    for seed in 1, 2:
        assert run([config, f"trainer.seed={seed}"]) == 0
        printed, rest = (out := capsys.readouterr().out).split("\n}\n")
        copy = json.loads(Path("out/a.json").read_text())
        assert copy == yaml.safe_load(Path("a.yaml").read_text())
        assert (copy["trainer"], copy["actions"]) == ({"seed": seed}, ["print", "validate"])
        assert json.loads(printed + "}")["trainer"] == {"seed": seed} and "secret" not in out + str(copy)
        assert rest.splitlines() == ["The config is in out/a.json", "The config is in a.yaml", "run.yaml: ok"]
    assert run(["a.yaml"]) == 0


@pytest.mark.parametrize("file", ["run.yaml", "notes.yaml", "other.yaml"])
def test_a_copy_replaces_no_file_of_the_users(config, file, capsys):
    Path("notes.yaml").write_text("- buy milk")
    Path("other.yaml").write_text("model:\n  name_or_path: other\n")
    before = Path(file).read_text()
    with pytest.raises(FileExistsError, match=f"to_yaml would replace {file}"):
        run([config, f"actions=[print, {{to_yaml: {file}}}]"])
    assert (Path(file).read_text(), capsys.readouterr().out) == (before, "")


def test_a_copy_never_replaces_the_config_that_runs(config):
    eLargeModel(config).update_config({"actions": [{"to_yaml": "./own.yaml"}]}).to_yaml("own.yaml")
    with pytest.raises(FileExistsError, match="to_yaml would replace"):
        run(["own.yaml"])


@pytest.mark.heavy
def test_tasks_are_checked_before_training_and_run_on_what_was_trained(tmp_path, llama, harness, capsys):
    tasks = {"eval": {"tasks": ["sums"], "num_fewshot": 2, "output_path": "out.json"}}
    config = tiny.config(tmp_path, llama, trainer={"max_training_steps": 1}) | {"actions": [tasks, "train", tasks]}
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    harness.check.side_effect = ValueError("no such task")
    with pytest.raises(ValueError, match="no such task"):
        run([str(path)])
    assert not (tmp_path / "run").exists()
    harness.check.side_effect = None
    assert run([str(path)]) == 0
    calls = [(call.args[0].model.name_or_path, call.kwargs) for call in harness.evaluate.call_args_list]
    assert calls == [(str(llama), tasks["eval"]), (str(tmp_path / "run/export"), tasks["eval"])]
    assert capsys.readouterr().out.endswith('{"sums": {"acc,none": 0.5}}\n')
