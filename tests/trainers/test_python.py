"""`train` with a model, a method and callbacks from Python."""

import json
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel import inference, trainers
from easydel.infra import base_module
from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.cli import main
from easydel.infra.elarge_model.methods.preferences import DPOSettings
from easydel.infra.elarge_model.schema import MethodSettings, key
from easydel.modules import load_model, lora
from easydel.trainers import Callback, Method, Terms, export, train
from easydel.trainers.methods.dpo import DPO
from easydel.trainers.methods.scoring import score
from tests.trainers import tiny
from tests.trainers.test_methods import pairs

heavy = pytest.mark.heavy
HELD_OUT = {"mixture": {"eval_fraction": 4}}


class Doubled(Method):
    factor = 2.0

    def terms(self, model, batch, guidance):
        total = -score(model, batch).logprobs.sum()
        return Terms({"objective": (self.factor * total, (batch["targets"] != -100).sum())})


class Recorder(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def _note(self, *event):
        self.events.append(event)
        return event[:2] == self.stop_at

    def on_step(self, step, metrics):
        return self._note("step", step, metrics["loss"])

    def on_evaluate(self, step, metrics):
        return self._note("evaluate", step, metrics["eval_loss"])

    def on_save(self, step, path):
        return self._note("save", step, (path / "graph.json").is_file() and path.name)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def values(model):
    return [np.array(leaf) for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))]


def edited(llama):
    model = load_model(llama)
    model.lm_head.kernel.set_value(model.lm_head.kernel[...] * 3)
    return model


@pytest.fixture(scope="module")
def plain(tmp_path_factory, llama):
    """A run from a config alone, to compare with."""
    return train(tiny.config(tmp_path_factory.mktemp("plain"), llama, **HELD_OUT))


def test_the_result_has_the_history_and_a_finished_run_says_so(plain, llama, capsys):
    assert plain.history == tiny.metrics(plain.folder, "step") and len(plain.history) == 8
    assert plain.tokenizer.decode(plain.tokenizer.encode("2+2")) == "2+2"
    loss, held_out = tiny.losses(plain.folder)[-1], plain.history[-1]["eval_loss"]
    assert repr(plain).startswith(
        f"TrainResult(folder='{plain.folder}', step=6, loss={loss:.4g}, eval_loss={held_out:.4g}"
    )
    assert len(repr(plain)) < len(str(plain.folder)) + 100
    assert "already finished" not in capsys.readouterr().out
    recorder = Recorder()
    again = train(tiny.config(plain.folder.parent, llama, **HELD_OUT), callbacks=[recorder])
    assert "has already finished, at step 6" in capsys.readouterr().out
    assert (again.history, again.evaluation, recorder.events) == (plain.history, plain.evaluation, [])


def test_a_loaded_model_and_a_data_frame_train_as_their_files_do(tmp_path, plain, llama):
    model, config = load_model(llama), tiny.config(tmp_path, llama, **HELD_OUT)
    config["mixture"]["informs"] = [{"data_files": pd.DataFrame(tiny.chats())}]
    before, recorder = values(model), Recorder()
    result = train(config, model=model, callbacks=[recorder])
    assert weights(result.folder / "export") == weights(plain.folder / "export")
    jax.tree.map(np.testing.assert_array_equal, values(model), before)
    assert not (result.folder / "starting_model").exists()
    lines = [
        ("step", n["step"], n["loss"]) if "loss" in n else ("evaluate", n["step"], n["eval_loss"])
        for n in plain.history
    ]
    assert recorder.events == [*lines, ("save", 6, "6")]


@heavy
@pytest.mark.parametrize("stop_at", [("step", 3), ("evaluate", 0), ("evaluate", 2), ("save", 4)], ids=str)
def test_a_callback_stops_at_its_step_and_the_run_resumes_exactly(tmp_path, plain, llama, stop_at):
    trainer = {"evaluation_steps": 2, "save_steps": 4, "log_steps": 2}
    config, step = tiny.config(tmp_path, llama, trainer=trainer, **HELD_OUT), stop_at[1]
    result = train(config, callbacks=[recorder := Recorder(stop_at)])
    assert (result.step, result.stopped_by, result.exit_status) == (step, f"Recorder.on_{stop_at[0]}", 0)
    assert [event[2] for event in recorder.events if event[0] == "step"] == tiny.losses(plain.folder)[:step]
    assert recorder.events[-1] == ("save", step, str(step))
    assert weights(result.folder / "export") != weights(plain.folder / "export")
    assert train(config).stopped_by is None
    assert weights(result.folder / "export") == weights(plain.folder / "export")


@heavy
def test_a_config_names_callbacks_and_one_that_fails_costs_no_step(tmp_path, llama, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from easydel.trainers import Callback\nclass Fail(Callback):\n def on_step(self, step, _): 1 / (step - 2)"
    (tmp_path / "my_watchers.py").write_text(source)
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, llama)))
    assert (
        main(["validate", "run.json", "trainer.callbacks=my_watchers:Fail"]) == 0 and "my_watchers" not in sys.modules
    )
    assert main(["train", "run.json", "trainer.callbacks=my_watchers:Lost"]) == 1
    assert "trainer.callbacks: can't import my_watchers:Lost" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["train", "run.json", "trainer.callbacks=my_watchers:Fail"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["2"]
    assert train("run.json").step == 6


@heavy
def test_a_method_is_a_class_that_the_run_knows_by_its_code(tmp_path, plain, llama, monkeypatch, capsys):
    config = tiny.config(tmp_path, llama, **HELD_OUT)
    result = train(config, method=Doubled)
    assert result.history[0]["eval_loss"] == pytest.approx(2 * plain.history[0]["eval_loss"], rel=1e-6)
    assert result.history[1]["loss"] == pytest.approx(2 * plain.history[1]["loss"], rel=1e-6)
    assert weights(export(result.folder, tmp_path / "out")) == weights(result.folder / "export")
    with pytest.raises(ValueError, match="trainer_type was '<Doubled>'"):
        train(config)
    assert main(["train", str(result.folder / "config.json")]) == 1
    assert "<Doubled> was passed from Python" in capsys.readouterr().err

    def terms(self, model, batch, guidance):
        total = -(score(model, batch).logprobs.sum())
        count_of = "targets"
        return Terms({"objective": (self.factor * total, (batch[count_of] != -100).sum())})

    for name, value, change in ("factor", 3.0, "was 2.0 and is now 3.0"), ("terms", terms, "was 'code "):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=f"method.{name} {change}"):
            patch.setattr(Doubled, name, value)
            train(config, method=Doubled)
    config["trainer"]["max_training_steps"] = 7
    assert train(config, method=Doubled).history[:8] == result.history


@heavy
def test_a_method_has_keys_of_its_own_or_a_built_in_methods(tmp_path, llama):
    class OffsetSettings(MethodSettings):
        offset: float = key("Added to the loss.", 1.0, ge=0)

    class Offset(Method[OffsetSettings, object]):
        kind = "pairs"

        def terms(self, model, batch, guidance):
            assert batch["input_ids"].shape[1] == 2
            return Terms({"objective": (0 * score(model, batch).logprobs.sum() + self.settings.offset, 1)})

    class Renamed(DPO):
        def terms(self, model, batch, guidance):
            assert isinstance(self.settings, DPOSettings) and self.settings.beta == 0.5
            return super().terms(model, batch, guidance)

    def run(name, method, **trainer):
        trainer |= {"max_training_steps": 1}
        return train(tiny.config(tmp_path / name, llama, pairs(4), trainer=trainer), method=method, model=edited(llama))

    with pytest.raises(ValueError, match=r"trainer\.offset: expected a number >= 0"):
        run("offset", Offset, offset=-1)
    assert run("offset", Offset, offset=5).history[0]["loss"] == 5
    # The reference is the model that was passed, not the one that the config names.
    assert run("dpo", Renamed, beta=0.5).history[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)


@heavy
@pytest.mark.parametrize("adapter", ["the config's", pytest.param("the model's", marks=pytest.mark.slow)])
def test_a_run_keeps_and_pins_a_model_that_no_files_hold(tmp_path, llama, adapter):
    def start(seed=0):
        model = edited(llama)
        if adapter == "the model's":
            lora.add_lora(model, rank=4, seed=seed)
        return model

    trainer = {"lora": {"rank": 4}} if adapter == "the config's" else {}
    start().save_pretrained(tmp_path / "saved")
    whole = train(tiny.config(tmp_path / "whole", tmp_path / "saved", trainer={"lora": {"rank": 4}}))
    shutil.rmtree(tmp_path / "saved")

    config, model = tiny.config(tmp_path, llama, trainer=trainer), start()
    del config["model"]
    first = train(config, model=model, callbacks=[Recorder(("step", 2))])
    assert lora.has_adapter(model) == (adapter == "the model's")
    assert first.model.lm_head.kernel.get_value() is model.lm_head.kernel.get_value()
    for other in [first.model, start(seed=1)] if adapter == "the model's" else [load_model(llama)]:
        with pytest.raises(ValueError, match="not the one that the run began with"):
            train(config, model=other)
    assert train(config, model=start(), callbacks=[Recorder(("step", 4))]).step == 4
    assert main(["train", str(first.folder / "config.json")]) == 0
    assert weights(export(first.folder, tmp_path / "out")) == weights(whole.folder / "export")


@pytest.mark.slow
def test_a_loaded_classifier_takes_the_datas_classes(tmp_path, llama):
    rows = pd.DataFrame({"text": list("abcdef"), "label": pd.Categorical(["x", "y", "z"] * 2)})
    config = tiny.config(tmp_path, llama, trainer={"max_training_steps": 1})
    config["mixture"]["informs"] = [{"data_files": rows}]
    with pytest.raises(ValueError, match="load it with num_labels=3"):
        train(config, model=load_model(llama, "sequence_classification"))
    model = load_model(llama, "sequence_classification", num_labels=3)
    folder = train(config, model=model).folder
    assert json.loads((folder / "export/config.json").read_text())["id2label"] == {"0": "x", "1": "y", "2": "z"}
    assert model.config.id2label["0"] == "LABEL_0"
    assert load_file(export(folder, tmp_path / "out") / "model.safetensors")["score.weight"].shape == (3, 32)


@pytest.mark.slow
def test_a_quantized_model_needs_no_copy_if_the_config_loads_it(tmp_path, llama):
    model = load_model(llama, base_config={"quantization": {"model": "int8", "block_size": 16}})
    with pytest.raises(ValueError, match=r"add trainer\.lora"):
        train(tiny.config(tmp_path, llama), model=model)
    for name, quantization in ("named", {"model": "int8", "block_size": 16}), ("copied", {}):
        config = tiny.config(tmp_path / name, llama, trainer={"lora": {"rank": 2}}, quantization=quantization)
        folder = train(config, model=model).folder
        assert (folder / "starting_model").exists() == (name == "copied")
        assert weights(folder / "export") == weights(tmp_path / "named/run/export")
        again = load_file(export(folder, tmp_path / name / "out") / "model.safetensors")
        for tensor, expected in load_file(folder / "export/model.safetensors").items():
            # A copy's weights are rounded before the adapter is added, and packed ones may be only after.
            rounding = np.spacing(np.abs(expected).max()) if name == "copied" else 0
            np.testing.assert_allclose(again[tensor], expected, rtol=0, atol=rounding)


class Silent(Callback):
    def on_step_end(self, step, metrics): ...


class Bare(Method):
    def terms(self, model, batch, guidance):
        return jnp.zeros(())


class Short(Doubled):
    metrics = ("accuracy",)


@pytest.mark.parametrize(
    ("arguments", "sections", "message"),
    [
        ({"model": "a/name"}, {}, "model is a str, not a loaded model"),
        ({"model": {"abstract": True}}, {}, "model has no weights"),
        ({"model": {}}, {"loader": {"dtype": "bf16"}}, "loader.dtype is bfloat16, but the model .* has float32"),
        ({"model": {}}, {"model": {"task": "seq_cls"}}, "model.task is sequence-classification, but"),
        ({"model": {}}, {"model": {"extra_kwargs": {"hidden_size": 8}}}, "hidden_size is 8, but .* has 32"),
        ({"model": {}}, {"quantization": {"model": "nf4"}, "trainer": {"lora": {}}}, "has plain weights"),
        ({"method": Doubled({})}, {}, "the class itself"),
        ({"method": Method}, {}, "needs a loss"),
        ({"method": Bare}, {}, "Bare.terms must return Terms"),
        ({"method": Short}, {}, "gives objective, but its weights and metrics also name accuracy"),
        ({"callbacks": [print]}, {}, "Callback, and print is not"),
        ({"callbacks": Silent()}, {}, "Silent would never be called"),
    ],
)
def test_a_mistake_is_named(tmp_path, llama, arguments, sections, message):
    if isinstance(arguments.get("model"), dict):
        arguments = {"model": load_model(llama, **arguments["model"])}
    with pytest.raises(ValueError, match=message):
        train(tiny.config(tmp_path, llama, **sections), **arguments)
    assert not any(tmp_path.glob("run/*/*.safetensors"))


def test_a_copy_of_the_model_replaces_nothing_of_the_users(tmp_path, llama, caplog):
    notes = tmp_path / "run/starting_model/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    config = tiny.config(tmp_path, llama, base_config={"values": {"gradient_checkpointing": "nothing_saveable"}})
    with pytest.raises(FileExistsError, match="would replace"):
        train(load_settings(config), model=edited(llama))
    assert list(notes.parent.iterdir()) == [notes]
    assert "no effect on it: base_config.values.gradient_checkpointing" in caplog.text


@pytest.mark.parametrize("package", [trainers, inference, base_module])
def test_completion_finds_the_names_that_load_late(package):
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, name) for name in dir(package))
