"""Exports in other types and formats, and their model cards. tests/parity has what other programs make of them."""

import json
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from easydel.infra.elarge_model import eLargeModel, load_settings, to_jsonable
from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model
from easydel.trainers import export, train
from easydel.trainers.shipping.card import model_card
from easydel.trainers.shipping.export_folder import export_is_current
from tests.trainers import tiny
from tests.trainers.test_ownership import contents, settings

LORA = {"lora": {"rank": 2}}
COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def edit_tokenizer(folder, **stages):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, stage in stages.items():
        setattr(backend, name, stage)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory, llama):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("base") / "model")
    return edit_tokenizer(folder, pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False))


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    return train(settings(tmp_path_factory.mktemp("adapted"), base, trainer=LORA)).folder


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_a_narrower_export_is_the_merged_weights_rounded(run, tmp_path, dtype, stored):
    assert main(["export", str(run), str(tmp_path), "--dtype", dtype]) == 0
    wide, narrow = (load_file(folder / "model.safetensors") for folder in (run / "export", tmp_path))
    assert wide.keys() == narrow.keys() and all(
        narrow[name].tobytes() == wide[name].astype(stored).tobytes() for name in wide
    )
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == np.dtype(stored).name


def test_a_weight_that_float16_cannot_hold_is_refused(base, tmp_path):
    model = load_model(base)
    model.lm_head.kernel[...] *= 1e9
    with pytest.raises(ValueError, match=r"lm_head.weight has values too large for float16"):
        model.save_pretrained(tmp_path, dtype="float16")
    assert not contents(tmp_path)


def test_an_adapter_alone_has_its_tokenizer_and_card(run, base, tmp_path):
    export(run, tmp_path, format="adapter")
    assert contents(tmp_path).items() > contents(run / "adapter").items()
    assert (
        not (tmp_path / "model.safetensors").exists() and "library_name: peft" in (tmp_path / "README.md").read_text()
    )
    assert (tmp_path / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    export(run, tmp_path, format="adapter", dtype="bf16")
    assert {one.dtype.name for one in load_file(tmp_path / "adapter_model.safetensors").values()} == {"bfloat16"}


def test_a_finished_run_exports_again_as_its_config_now_says(run, base, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(folder / "export")
    train(settings(tmp_path, base, trainer=LORA | {"export_format": "adapter"}))
    assert not (folder / "export").exists()
    train(settings(tmp_path, base, trainer=LORA | {"export_dtype": "bf16"}))
    assert load_file(folder / "export/model.safetensors")["lm_head.weight"].dtype == ml_dtypes.bfloat16
    assert export_is_current(folder, exact=False) and not export_is_current(folder)
    train(settings(tmp_path, base, trainer=LORA | {"export_format": "gguf", "export_dtype": "q8_0"}))
    assert contents(folder / "export").keys() == {"model.gguf", "README.md", ".easydel-export.json"}


@pytest.mark.parametrize("form", [{"export_format": "adapter"}, {"export_format": "gguf"}, {"export_dtype": "fp8"}])
def test_what_was_trained_is_loaded_again_whatever_its_export(run, base, tmp_path, form):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    large = eLargeModel(settings(tmp_path, base, trainer=LORA | form))
    trained = large.train().model
    large.clear_cache()
    ids = np.arange(8)[None]
    np.testing.assert_allclose(large.build_model()(ids).logits, trained(ids).logits, atol=1e-6)


def test_a_gguf_name_needs_its_format(run, tmp_path):
    with pytest.raises(ValueError, match="add --format gguf"):
        export(run, tmp_path / "demo.gguf")


def test_an_export_replaces_only_one_of_its_own_format(run, tmp_path):
    export(run, out := tmp_path / "out")
    with pytest.raises(FileExistsError, match="an export in the format hf"):
        export(run, out, format="gguf")
    export(run, file := out / "model.gguf", format="gguf")
    with pytest.raises(FileExistsError, match="--force"):
        export(run, file, format="gguf")
    export(run, out)
    assert gguf.GGUFReader(file).fields["general.description"].contents().startswith("---\nlibrary_name: gguf")
    for _ in range(2):
        export(run, folder := tmp_path / "gguf", format="gguf")
    assert (folder / "model.gguf").read_bytes() == file.read_bytes()
    (folder / "model.gguf").write_bytes(b"quantized further")
    with pytest.raises(FileExistsError, match="not of an earlier export"):
        export(run, folder, format="gguf")


@pytest.mark.parametrize(
    ("config", "stages", "message"),
    [
        ({"model_type": "olmo2"}, {}, "A olmo2 model can't be exported as GGUF; llama, mistral"),
        ({"hidden_act": "gelu"}, {}, "has no activation gelu"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "has no rotary scaling dynamic"),
        ({}, {"normalizer": normalizers.Lowercase()}, r"no name for in llama.cpp \(Lowercase, ByteLevel\)"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_before_training(base, tmp_path, config, stages, message):
    folder = edit_tokenizer(shutil.copytree(base, tmp_path / "model"), **stages)
    (folder / "config.json").write_text(json.dumps(tiny.LLAMA | config))
    with pytest.raises(ValueError, match=message):
        train(settings(tmp_path, folder, trainer={"export_format": "gguf"}))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("trainer", "actions", "message"),
    [
        ({"export_dtype": "q8_0"}, ["train"], "format hf is one of fp32, bf16, fp16, fp8, not 'q8_0'"),
        ({"export_format": "adapter"}, ["train"], "add trainer.lora"),
        ({"export_format": "gguf"}, ["train", "serve"], "can't read GGUF"),
    ],
)
def test_a_config_is_refused(tmp_path, trainer, actions, message):
    with pytest.raises(ValueError, match=message):
        load_settings(settings(tmp_path, "any", trainer=trainer) | {"actions": actions})


def test_an_edited_card_stays(run, tmp_path, caplog):
    export(run, tmp_path, dtype="bf16")
    export(run, tmp_path)
    card = tmp_path / "README.md"
    assert card.read_text() == (run / "export/README.md").read_text()
    assert (
        f"`{tiny.losses(run)[0]:.4g} at step 1`" in card.read_text() and str(run.parent.parent) not in card.read_text()
    )
    card.write_text(edited := card.read_text().replace("A trained model", "My model"))
    export(run, tmp_path, force=True)
    assert card.read_text() == edited and "stays as it is" in caplog.text


def test_a_card_names_what_is_public_and_nothing_private():
    informs = [
        {"type": "openai/gsm8k", "name": "main", "revision": COMMIT, "split": "a|`\n# b"},
        {"data_files": {"train": ["/home/secret/a.jsonl", "https://me:secret@example.com/b.csv?token=secret"]}},
        {"type": "secret/folder", "revision": "main"},
        {"data_files": [{"text": "secret.txt"}]},
    ]
    config = {
        "model": {"name_or_path": "Qwen/Qwen3-8B", "revision": COMMIT, "chat_template": "/secret.jinja"},
        "loader": {"token": "hf_secret", "cache_dir": "/secret"},
        "mixture": {"informs": informs},
        "trainer": {"save_directory": "secret", "wandb_project": "secret", "warmup_steps": 7, "lora": {"rank": 4}},
    }
    history = [{"step": step, "loss": 1 / step, "eval_loss": 2 / step} for step in (1, 4, 8)]
    card = model_card(to_jsonable(load_settings(config)), history, 4, "hf", "bf16")
    header = yaml.safe_load(card.split("---\n")[1])
    assert (header["base_model"], header["datasets"]) == ("Qwen/Qwen3-8B", ["openai/gsm8k"])
    assert "secret" not in card and card.count(COMMIT) == 2 and "\n# b" not in card
    for wanted in "`a.jsonl`, `b.csv`", "`warmup_steps` | `7`", "`lora.rank` | `4`", "`2 at step 1` | `0.5 at step 4`":
        assert wanted in card
    local = to_jsonable(load_settings(config | {"model": {"name_or_path": "secret/model"}}))
    assert "secret" not in model_card(local, history, 4, "hf", None)


def test_lora_keys_that_are_switched_off_change_no_run(run, base, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    train(settings(tmp_path, base, trainer={"lora": {"rank": 2, "use_rslora": False}}))
    assert (
        contents(export(folder, tmp_path / "out"))["model.safetensors"] == contents(run / "export")["model.safetensors"]
    )
