"""What a command takes as MODEL, and what `easydel serve` and the `serve` action hand to the server."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from easydel.inference import loading
from easydel.inference.loading import default_sampling, open_model
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model, lora
from tests.models.adapters import write_adapter
from tests.trainers import tiny
from tests.trainers.data.tokenizers import IM_END, IM_START, VOCAB_SIZE, write_tokenizer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def weightless(tmp_path):
    """Loading its weights would fail with a message of its own."""
    folder = write_tokenizer(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.LLAMA))
    return folder


@pytest.fixture
def served(monkeypatch):
    """What the server would have been given, once it has asked for its engine."""
    seen = SimpleNamespace()

    def serve(make_engine, **options):
        seen.options = options
        make_engine()
        return 0

    def engine(model, **settings):
        seen.model, seen.settings = model, settings

    monkeypatch.delenv("EASYDEL_API_KEY", raising=False)
    monkeypatch.setattr("easydel.inference.server.serve", serve)
    monkeypatch.setattr("easydel.inference.engine.eSurge", engine)
    return seen


def logits(model):
    return np.asarray(model(np.arange(20)[None]).logits)


def dtypes(opened):
    return opened.settings.loader.dtype, opened.settings.loader.param_dtype


def test_devices_split_each_layer_unless_the_user_says_otherwise(weightless):
    assert list(open_model(weightless).settings.sharding.axis_dims) == [1, 1, 1, -1, 1]
    given = open_model(weightless, overrides=["sharding.axis_dims=[-1,1,1,1,1]"])
    assert list(given.settings.sharding.axis_dims) == [-1, 1, 1, 1, 1]


def test_dtypes_follow_the_device_and_then_the_user(weightless, monkeypatch):
    assert dtypes(open_model(weightless)) == ("float32", "float32")
    assert dtypes(open_model(weightless, overrides=["loader.dtype=fp16"])) == ("float16", "float16")
    assert dtypes(open_model(weightless, overrides=["loader.dtype=fp8"]))[1] == "bfloat16"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert dtypes(open_model(weightless)) == ("bfloat16", "bfloat16")
    assert dtypes(open_model(weightless, overrides=["loader.param_dtype=fp32"])) == ("bfloat16", "float32")
    assert dtypes(open_model(weightless, overrides=["platform.backend=cpu"])) == ("float32", "float32")


def test_a_system_prompt_goes_through_the_template(weightless):
    turns = [[IM_START, *text, IM_END, *b"\n"] for text in (b"system\nAdd.", b"user\n1+1")]
    expected = [*turns[0], *turns[1], IM_START, *b"assistant\n"]
    assert open_model(weightless).tokenizer.encode_prompt("1+1", "Add.") == expected
    write_tokenizer(weightless, chat_template=None)
    with pytest.raises(ValueError, match="no chat template"):
        open_model(weightless).tokenizer.encode_prompt("1+1", "Add.")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"eos_token_id": 1}, {"temperature": 0}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({"do_sample": True, "top_k": 20, "top_p": 0.95, "min_p": None}, {"top_k": 20, "top_p": 0.95}),
    ],
)
def test_sampling_follows_the_generation_config(weightless, saved, expected):
    (weightless / "generation_config.json").write_text(json.dumps(saved))
    assert default_sampling(Tokenizer.from_pretrained(weightless)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./nowhere", "no model folder at ./nowhere"),
        ("model esurge.page_size=48", "esurge.page_size: expected a power of two"),
        ("model loder.dtype=bf16", "did you mean 'loader'?"),
        ("model --port 70000", "serve.port: expected an integer >= 0 and <= 65535"),
        ("model --max-queue -1", "serve.max_queue: expected an integer >= 0"),
        ("model --host=", "serve.host: is empty"),
        ("model --api-key=", "--api-key must be one or more"),
        ("model serve.require_api_key=true", "set EASYDEL_API_KEY"),
        ("model model.task=text-classification", "it writes no text"),
        ("model model.chat_template=missing.jinja", "missing.jinja does not exist"),
        ("model sharding.axis_dims=1,1,1,3,1", "doesn't fit the number of devices"),
        ("model --adapter model", "not a PEFT adapter"),
        ("gpt2", "gpt2 has no tokenizer.json"),
        ("gpt2 esurge.max_model_len=65", "the model has 64 positions"),
        ("whisper", "whisper needs audio"),
        ("orphan", "orphan is an adapter for ./moved. There is no model folder at ./moved. Name its base model"),
        ("orphan --adapter orphan", "takes only one"),
        ("run", "needs easydel-trainers"),
        ("run/checkpoints/4", "needs easydel-trainers"),
    ],
)
def test_mistakes_are_reported_before_weights_load(weightless, served, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder := weightless.parent)
    monkeypatch.setattr(loading, "entry_points", lambda group: [])
    for name in ("gpt2", "whisper", "orphan", "run/checkpoints/4"):
        (folder / name).mkdir(parents=True)
    (folder / "gpt2/config.json").write_text('{"model_type": "gpt2", "n_positions": 64, "n_layer": 1}')
    (folder / "whisper/config.json").write_text('{"model_type": "whisper"}')
    (folder / "orphan/adapter_config.json").write_text('{"base_model_name_or_path": "./moved"}')
    (folder / "run/config.json").write_text('{"format_version": 2, "trainer": {}}')
    assert main(["serve", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_an_adapter_brings_its_tokenizer_if_that_has_new_tokens(weightless, tmp_path):
    def ids(**options):
        return open_model(weightless, **options).tokenizer.encode_prompt("<a>")

    adapter = write_tokenizer(tmp_path / "adapter", chat_template="{{ messages[0].content }}")
    plain = [IM_START, *b"user\n<a>", IM_END, 10, IM_START, *b"assistant\n"]
    assert ids(adapter=adapter) == plain
    write_tokenizer(adapter, chat_template="{{ messages[0].content }}", extra_tokens=["<a>"])
    assert ids(adapter=adapter) == ids(overrides=[f"model.adapter={adapter}"]) == [VOCAB_SIZE]
    assert ids(adapter=adapter, overrides=[f"model.tokenizer={weightless}"]) == plain


def test_new_tokens_that_no_tokenizer_has_are_named(llama, served, tmp_path, capsys):
    weights, names = load_file(llama / "model.safetensors"), ("model.embed_tokens.weight", "lm_head.weight")
    adapter = write_adapter(tmp_path / "adapter", {name: np.pad(weights[name], ((0, 2), (0, 0))) for name in names})
    assert main(["serve", str(llama), "--adapter", str(adapter)]) == 0
    assert "has 2 tokens that the tokenizer lacks" in capsys.readouterr().err
    write_tokenizer(adapter, extra_tokens=["<a>", "<b>"])
    assert main(["serve", str(llama), "--adapter", str(adapter)]) == 0
    assert "warning" not in capsys.readouterr().err
    assert served.settings["tokenizer"].decode([VOCAB_SIZE + 1], skip_special_tokens=False) == "<b>"


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert main(["serve", "model"]) == 1
    assert "needs fastapi: pip install 'easydel-inference[serve]'" in capsys.readouterr().err


def test_help_and_early_mistakes_import_no_jax():
    lines = ["serve --help", "chat --help", "serve ./nowhere", "chat m esurge.page_size=3", "chat m --top-p 7"]
    code = f"""
import contextlib, sys
from easydel.infra.elarge_model.cli import main
for line in {lines}:
    with contextlib.suppress(SystemExit):
        main(line.split())
assert "jax" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("usage:"), result.stderr.count("error:")) == (0, 2, 3)


def test_flags_and_overrides_reach_the_server_and_the_engine(llama, served, monkeypatch, capsys):
    monkeypatch.setenv("EASYDEL_API_KEY", "from-the-environment")
    assert main(["serve", str(llama)]) == 0
    assert f"Loading {llama}.\nCompiling the engine." in capsys.readouterr().err
    usual = {"host": "127.0.0.1", "port": 11556, "max_queue": 256, "defaults": {"temperature": 0}}
    assert served.options == usual | {"name": str(llama), "api_key": "from-the-environment"}
    flags = "--host ::1 esurge.page_size=16 --port 0 --api-key k --served-model-name null --max-queue 3"
    assert main(["serve", str(llama), *flags.split(), "loader.dtype=bf16"]) == 0
    assert served.options == usual | {"host": "::1", "port": 0, "api_key": "k", "name": "null", "max_queue": 3}
    assert served.settings.items() >= {"page_size": 16, "max_num_seqs": 32, "own_weights": True}.items()
    assert served.model.runtime.param_dtype == jax.numpy.bfloat16


def test_run_serves_the_configs_model_and_checks_before_it_trains(llama, served, tmp_path, monkeypatch, capsys):
    config = tiny.config(tmp_path, llama, esurge={"max_num_seqs": 3}) | {"actions": [{"serve": {"port": 8000}}]}
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["run", str(path)]) == 0
    assert (served.options["name"], served.options["port"], served.settings["max_num_seqs"]) == (str(llama), 8000, 3)
    monkeypatch.setattr("easydel.trainers.train", train := Mock())
    assert main(["run", str(path), "actions=[train, serve]", "serve.require_api_key=true"]) == 1
    assert "EASYDEL_API_KEY" in capsys.readouterr().err and not train.called


@pytest.mark.heavy
def test_every_folder_of_a_run_gives_what_was_trained(llama, served, tmp_path):
    trainer = {"lora": {"rank": 2}, "learning_rate": 0.03, "max_training_steps": 2, "save_steps": 1}
    config = tiny.config(tmp_path, llama, trainer=trainer, esurge={"max_num_seqs": 3}) | {"actions": ["train", "serve"]}
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["run", str(path)]) == 0
    run, trained = tmp_path / "run", load_model(llama)
    untrained = logits(trained)
    lora.load_adapter(trained, run / "adapter")
    expected = logits(trained)
    assert np.abs(expected - untrained).max() > 0.01
    np.testing.assert_allclose(logits(served.model), expected, atol=1e-5)
    for name in (run, run / "adapter", run / "checkpoints/2"):
        np.testing.assert_allclose(logits(open_model(name).load()), expected, atol=1e-5)
    assert np.abs(logits(open_model(run / "checkpoints/1").load()) - expected).max() > 0.01

    shutil.rmtree(run / "export")
    opened = open_model(run, overrides=["esurge.page_size=16"])
    assert (opened.settings.esurge.max_num_seqs, opened.settings.esurge.page_size) == (3, 16)
    np.testing.assert_allclose(logits(opened.load()), expected, atol=1e-5)
    for options in ({"adapter": run / "adapter"}, {"overrides": ["quantization.model=nf4"]}):
        with pytest.raises(ValueError, match="needs whole weights"):
            open_model(run, **options)


@pytest.mark.slow
def test_a_quantized_run_is_served_with_its_adapter_unmerged(llama, served, tmp_path):
    sections = {"trainer": {"lora": {"rank": 2}, "max_training_steps": 2}, "quantization": {"model": "nf4"}}
    config = tiny.config(tmp_path, llama, **sections) | {"actions": ["train", "serve"]}
    (path := tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["run", str(path)]) == 0
    np.testing.assert_allclose(logits(served.model), logits(load_model(tmp_path / "run/export")), atol=1e-5)
