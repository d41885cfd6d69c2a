"""Models, adapters and tokenizers through the Hub's real client: from a mirror, by commit, and offline."""

import shutil

import huggingface_hub
import numpy as np
import pytest

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.factory.hub import ModelFiles, dataset_commit
from easydel.modules import load_model, lora
from tests.factory.mirror import serving
from tests.models import adapters, tiny
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

IDS = [3, 9, 27, 7, 21]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    load_model(write_tokenizer(tiny.save(tmp_path_factory.mktemp("whole")))).save_pretrained(
        folder, max_shard_bytes=9000
    )
    (folder / "generation_config.json").unlink()
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as mirror:
        yield mirror


@pytest.fixture
def go_offline(monkeypatch, mirror):
    def go():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        mirror.requests.clear()

    yield go
    assert not mirror.requests


def check(revision=None):
    logits = load_model("org/m", revision=revision)([IDS]).logits[0]
    np.testing.assert_allclose(logits, tiny.logits(IDS), atol=1e-4)
    tokenizer = Tokenizer.from_pretrained("org/m", revision=revision)
    assert tokenizer.encode("a") == [97] and tokenizer.template().source == CHATML


@pytest.mark.parametrize("listed", [True, False], ids=["with the list of files", "as older clients left it"])
def test_a_download_loads_offline(mirror, go_offline, sharded, tmp_path, listed):
    commit = mirror.push("org/m", sharded)
    huggingface_hub.snapshot_download("org/m")
    if not listed:
        shutil.rmtree(tmp_path / "cache/models--org--m/trees", ignore_errors=True)
    go_offline()
    assert ModelFiles("org/m").commit() == commit
    check()
    check(commit)
    with pytest.raises(FileNotFoundError, match="org/other is not a folder or in the Hub's cache"):
        load_model("org/other")


@pytest.mark.parametrize("left_out", ["generation_config.json", "model-00002*"])
def test_a_file_that_was_not_downloaded_is_not_taken_for_absent(mirror, go_offline, sharded, tmp_path, left_out):
    folder = shutil.copytree(sharded, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    mirror.push("org/m", folder)
    huggingface_hub.snapshot_download("org/m", ignore_patterns=[left_out])
    go_offline()
    with pytest.raises(FileNotFoundError, match=f"Its {left_out}"):
        load_model("org/m")


@pytest.mark.parametrize("lists", [True, False], ids=["with an API", "files alone"])
def test_a_mirror_with_plain_404s(mirror, sharded, lists):
    mirror.lists = lists
    mirror.push("org/m", sharded)
    check()
    with pytest.raises(FileNotFoundError, match=r"org/other is not a folder.* has no config\.json"):
        load_model("org/other")


def test_a_commit_outlives_the_next_and_the_name_still_works_offline(mirror, go_offline, sharded, tmp_path):
    first = mirror.push("org/m", sharded)
    assert ModelFiles("org/m").commit() == dataset_commit("org/m", None) == first
    second = mirror.push("org/m", write_tokenizer(tiny.save(tmp_path / "new", vocab_size=5), chat_template="{{ 1 }}"))
    assert dataset_commit("org/m", None, "main") == second != first
    check(first)
    assert Tokenizer.from_pretrained("org/m", chat_template="org/m", revision=first).template().source == CHATML
    mirror.requests.clear()
    assert ModelFiles("org/m", second).commit() == dataset_commit("org/m", None, second) == second
    assert not mirror.requests and ModelFiles(sharded).commit() is None
    go_offline()
    check(first)
    check()


@pytest.mark.heavy
def test_other_repositories_do_not_get_the_model_s_revision(mirror, go_offline, sharded, tmp_path):
    model = adapters.adapted(load_model(sharded))
    lora.save_adapter(model, tmp_path / "adapter")
    commit, adapter = mirror.push("org/m", sharded), mirror.push("org/adapter", tmp_path / "adapter")
    mirror.push("org/words", write_tokenizer(tmp_path / "words", extra_tokens=["<x>"], chat_template="{{ 1 }}"))
    for offline in (False, True):
        if offline:
            go_offline()
        assert ModelFiles("org/adapter").commit() == adapter
        loaded = load_model("org/m", revision=commit, adapter="org/adapter")
        np.testing.assert_allclose(loaded([IDS]).logits, model([IDS]).logits, atol=1e-6)
        tokenizer = Tokenizer.from_pretrained(
            "org/m", revision=commit, tokenizer="org/words", chat_template="org/words"
        )
        assert tokenizer.encode("<x>") == [260] and tokenizer.template().source == "{{ 1 }}"
