"""Hub access, with the client's functions mocked."""

import huggingface_hub
import pytest
from huggingface_hub import errors

from easydel.infra.factory.hub import ModelFiles

ACCESS = {"revision": "v1", "token": "key", "cache_dir": "cache"}


def fail(monkeypatch, kind):
    def call(*args, **options):
        raise kind.__new__(kind, "the\ncause")  # Some constructors want an HTTP response.

    for function in ("hf_hub_download", "snapshot_download", "file_exists"):
        monkeypatch.setattr(huggingface_hub, function, call)


@pytest.mark.parametrize(
    ("kind", "raised", "message"),
    [
        (errors.GatedRepoError, PermissionError, "org/m is gated: accept its terms .* HF_TOKEN or loader.token"),
        (errors.RepositoryNotFoundError, FileNotFoundError, "not a folder or a model on the Hub. For a private one"),
        (errors.HFValidationError, FileNotFoundError, "not a folder or a model on the Hub"),
        (errors.RevisionNotFoundError, FileNotFoundError, "has no revision v1"),
        (errors.LocalEntryNotFoundError, FileNotFoundError, "or in the Hub's cache, and the Hub is out of reach"),
        (RuntimeError, OSError, "Can't fetch the .* of org/m from the Hub: the cause"),
    ],
)
def test_every_way_of_asking_fails_alike(monkeypatch, kind, raised, message):
    fail(monkeypatch, kind)
    files = ModelFiles("org/m", **ACCESS)
    for ask in (files.config, lambda: files.find_all(["a"]), lambda: files.has("a")):
        with pytest.raises(raised, match=message):
            ask()


def test_a_file_that_the_model_lacks(monkeypatch):
    fail(monkeypatch, errors.RemoteEntryNotFoundError)
    assert ModelFiles("org/m").json("generation_config.json") is None


def test_only_the_files_asked_for_are_fetched(monkeypatch, tmp_path):
    def snapshot(name, allow_patterns, tqdm_class, **access):
        assert (name, allow_patterns, access) == ("org/m", ["a", "b"], ACCESS)
        (tmp_path / "a").touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    files = ModelFiles("org/m", **ACCESS)
    assert files.find_all(["a", "b"]) == {"a": tmp_path / "a"}
    assert "key" not in repr(files)


@pytest.mark.parametrize("name", ["./gone", "/gone", "~/gone", "a/b/gone"])
def test_a_path_is_not_taken_to_the_hub(monkeypatch, name):
    fail(monkeypatch, RuntimeError)
    with pytest.raises(FileNotFoundError, match="There is no model folder"):
        ModelFiles(name).find_all(["a"])
