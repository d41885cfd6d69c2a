"""`save_pretrained` with the files that turn text and images into a model's inputs."""

import json
import shutil
from functools import partial

import jax
import pytest

from easydel.infra.base_module.text import Tokenizer
from easydel.modules import load_model, lora
from tests.models import tiny
from tests.trainers.data.tokenizers import CHATML, IM_END, write_tokenizer

OWN = {"config.json", "generation_config.json", "model.safetensors"}


def text_files(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if name not in OWN}


@pytest.fixture
def base(tmp_path):
    folder = write_tokenizer(tiny.save(tmp_path / "base"), chat_template=None)
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text("{{ 'base' }}")
    (folder / "preprocessor_config.json").write_text('{"size": 4}')
    return folder


def test_a_model_brings_its_own_files_even_if_their_folder_is_gone(base, tmp_path):
    model, expected = load_model(base), text_files(base)
    shutil.rmtree(base)
    jax.tree.map(lambda array: array, model).save_pretrained(tmp_path / "out")
    assert len(expected) == 5 and text_files(tmp_path / "out") == expected


def test_a_copy_of_a_folder_gives_the_same_pytree(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    assert jax.tree.structure(load_model(base)) == jax.tree.structure(load_model(copy))


def test_whatever_is_saved_goes_to_a_local_folder(base, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path))
    lora.add_lora(model := load_model(base))
    savers = model.save_pretrained, partial(lora.save_adapter, model), Tokenizer.from_pretrained(base).save_pretrained
    for index, save in enumerate(savers):
        with pytest.raises(ValueError, match="is a URL"):
            save(tmp_path.as_uri())
        save(f"~/{index}")
        assert any((tmp_path / str(index)).iterdir()) and not any(work.iterdir())


def test_a_tokenizer_in_the_folder_stays(base, tmp_path):
    expected = text_files(out := write_tokenizer(tmp_path / "out"))
    load_model(base).save_pretrained(out)
    assert text_files(out) == expected


@pytest.mark.parametrize("given", [True, False], ids=["as an argument", "saved afterwards"])
def test_another_tokenizer_leaves_no_template_of_the_old_one_to_win(base, tmp_path, given):
    model, out = load_model(base), tmp_path / "out"
    other = Tokenizer.from_pretrained(base, tokenizer=write_tokenizer(tmp_path / "other"), processor_kwargs={"size": 8})
    model.save_pretrained(out)
    if given:
        model.save_pretrained(out, tokenizer=other)
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == IM_END
    else:
        other.save_pretrained(out)
    saved = Tokenizer.from_pretrained(out)
    assert saved.template().source == saved.template(tools=[{"name": "add"}]).source == CHATML
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 8}


@pytest.mark.parametrize("given", [True, False], ids=["as an argument", "saved afterwards"])
@pytest.mark.parametrize("place", ["mine", "base"])
def test_a_file_of_the_user_stays_with_a_warning(base, tmp_path, caplog, given, place):
    other = Tokenizer.from_pretrained(base, tokenizer=write_tokenizer(tmp_path / "other"))
    (out := tmp_path / place).mkdir(exist_ok=True)
    mine = {"chat_template.jinja": "{{ 'mine' }}", "added_tokens.json": '{"<mine>": 300}'}
    for name, text in (mine | {"tokenizer_config.json": "{}"}).items():
        (out / name).write_text(text)
    if given:
        load_model(base).save_pretrained(out, tokenizer=other)
    else:
        other.save_pretrained(out)
    assert (out / "tokenizer_config.json").read_bytes() == (tmp_path / "other/tokenizer_config.json").read_bytes()
    for name, text in mine.items():
        assert (out / name).read_text() == text
        assert f"{out / name} overrides the tokenizer" in caplog.text
