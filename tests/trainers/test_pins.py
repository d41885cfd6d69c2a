"""A run goes on with, and is merged into, exactly what it first read."""

import datetime
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from easydel.infra.elarge_model.cli import main
from easydel.trainers import evaluate, export, train
from easydel.trainers.run import pins
from easydel.trainers.run.weights import sampled_identity
from tests.factory.mirror import serving
from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML

pytestmark = pytest.mark.heavy


def lora(folder, model, steps, /, **sections):
    return tiny.config(folder, model, trainer={"lora": {"rank": 4}, "max_training_steps": steps}, **sections)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_change_to_the_base_that_samples_would_miss_is_refused(tmp_path, llama):
    base = shutil.copytree(llama, tmp_path / "base")
    save_file({"unread": (values := np.zeros(2**20, np.float32))}, base / "more.safetensors")
    run, samples = train(lora(tmp_path, base, 1)).folder, sampled_identity(str(base))
    values[2**16] = 1
    save_file({"unread": values}, base / "more.safetensors")
    assert sampled_identity(str(base)) == samples
    with pytest.raises(ValueError, match="holds other weights than it did"):
        train(lora(tmp_path, base, 2))
    for command in lambda: export(run, tmp_path / "out"), lambda: evaluate(lora(tmp_path, base, 1)):
        with pytest.raises(ValueError, match="trained from another model"):
            command()
    assert not (tmp_path / "out").exists()


def test_an_export_says_that_the_bases_config_has_changed(tmp_path, llama, caplog):
    base = shutil.copytree(llama, tmp_path / "base")
    run = train(lora(tmp_path, base, 1)).folder
    export(run, tmp_path / "out")
    assert "is not as the run read it" not in caplog.text
    (base / "config.json").write_text((base / "config.json").read_text().replace(": 512", ": 999"))
    export(run, tmp_path / "out")
    assert "max_position_embeddings was 512 and is now 999" in caplog.text


def test_a_hub_base_stays_at_the_commit_that_the_run_began_with(tmp_path, llama, monkeypatch):
    expected = weights(train(lora(tmp_path / "local", llama, 2)).folder / "export")
    with serving(monkeypatch, tmp_path / "hub") as hub:
        first = hub.push("acme/base", llama)
        train(lora(tmp_path, "acme/base", 1))
        second = hub.push("acme/base", tiny.write_model(tmp_path / "retrained", seed=1))
        shutil.rmtree(tmp_path / "hub")
        run = train(lora(tmp_path, "acme/base", 2)).folder
        assert weights(run / "export") == weights(export(run, tmp_path / "out")) == expected
        for adapter in run / "adapter", tmp_path / "out" / "adapter":
            assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == first
        assert train(run / "config.json").step == 2
        with pytest.raises(ValueError, match=f"model.revision was '{first}' and is now '{second}'"):
            train(lora(tmp_path, "acme/base", 3, model={"revision": second}))


def test_a_streamed_hub_data_set_stays_at_its_commit(tmp_path, llama, monkeypatch):
    import datasets

    from easydel.trainers.data.sources import data_sets

    commits = {"a" * 40: tiny.chats(24), "b" * 40: tiny.chats(30)[::-1]}
    newest = ["a" * 40]
    monkeypatch.setattr(data_sets, "dataset_commit", lambda name, token, revision: revision or newest[0])
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *_, revision, **__: datasets.Dataset.from_list(commits[revision]).to_iterable_dataset(),
    )

    def run(name, steps):
        mixture = {"informs": [{"type": "acme/chats"}], "streaming": True}
        return train(tiny.config(tmp_path / name, llama, mixture=mixture, trainer={"max_training_steps": steps})).folder

    whole = run("whole", 4)
    run("halves", 2)
    newest[0] = "b" * 40
    assert tiny.losses(run("halves", 4)) == tiny.losses(whole) != tiny.losses(run("later", 4))


def test_a_template_that_prints_the_date_keeps_the_day_on_which_the_run_began(tmp_path, llama, monkeypatch):
    def run(name, steps, today, **model):
        clock = SimpleNamespace(today=lambda: datetime.date.fromisoformat(today))
        monkeypatch.setattr(pins, "datetime", SimpleNamespace(date=clock))
        model["chat_template"] = "{{ strftime_now('%d') }}" + CHATML
        trainer = {"max_training_steps": steps}
        return tiny.losses(train(tiny.config(tmp_path / name, llama, model=model, trainer=trainer)).folder)

    run("halves", 1, "2031-05-06")
    assert run("halves", 2, "2031-05-07") == run("whole", 2, "2031-05-06") != run("later", 2, "2031-05-07")
    with pytest.raises(ValueError, match="chat_template_date was '2031-05-06' and is now '2031-05-09'"):
        run("halves", 3, "2031-05-07", chat_template_date="2031-05-09")


def test_generate_answers_with_a_runs_newest_checkpoint(tmp_path, llama, capsys):
    def reply(model):
        capsys.readouterr()
        assert main(["generate", str(model), "--prompt", "2+2", "--max-new-tokens", "6", "--temperature", "0"]) == 0
        return capsys.readouterr().out

    rows = [tiny.chat("2+2", "four")] * 8
    run = train(tiny.config(tmp_path, llama, rows, trainer={"max_training_steps": 1})).folder
    old = shutil.copytree(run / "export", tmp_path / "old")
    train(tiny.config(tmp_path, llama, rows, trainer={"max_training_steps": 30}))
    new = shutil.move(run / "export", tmp_path / "new")
    assert reply(run) == reply(new) == "four\n" != reply(old)
    shutil.copytree(old, run / "export")  # as when the longer run is stopped before its export
    assert reply(run) == reply(new)
    shutil.rmtree(run / "checkpoints")
    assert reply(run) == reply(old)
