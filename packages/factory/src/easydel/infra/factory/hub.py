"""A model's files, from a folder or the Hugging Face Hub. Its client is slow to import, so that waits for a use."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]  # a parsed JSON object, such as a config.json

_COMMIT = re.compile("[0-9a-f]{40}")
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
_FETCHED_ALONE = {*_CONFIGS, "generation_config.json"}


class BadFileError(OSError, ValueError):
    """A file that is there but can't be parsed. Callers know it as either base."""


@dataclass(frozen=True)
class ModelFiles:
    """Those on the Hub are downloaded when they are asked for, and come from its cache when offline."""

    name_or_path: str | os.PathLike[str]
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None

    def __str__(self) -> str:
        return os.fspath(self.name_or_path)

    @property
    def folder(self) -> Path | None:
        """None for a name that the Hub may know."""
        path = Path(self.name_or_path).expanduser()
        if path.is_dir():
            return path
        if path.is_file():
            raise NotADirectoryError(f"{self} is a file: name the model's folder, which holds config.json")
        if path.is_absolute() or str(self).startswith(".") or str(self).count("/") > 1:
            raise FileNotFoundError(f"There is no model folder at {self}")
        return None

    def commit(self) -> str | None:
        """The commit that the name and revision mean now; offline, the one last seen. None for a folder."""
        if self.folder:
            return None
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        # A download notes the commit in the cache's refs, so the name still works offline after a pinned run.
        for path in filter(None, map(self.find, _CONFIGS)):
            return path.parent.name
        raise self._no_model()

    def find(self, filename: str) -> Path | None:
        if folder := self.folder:
            return folder / filename if (folder / filename).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        with self._asking(filename) as access:
            try:
                return Path(hf_hub_download(str(self), filename, **access))
            except errors.LocalEntryNotFoundError as error:
                return None if _plain_404(error) else self._cached(filename, error)
            except errors.EntryNotFoundError:
                return None

    def find_all(self, filenames: Sequence[str]) -> dict[str, Path]:
        """Those of some small files that the model has, without a request for each or a progress bar."""
        if folder := self.folder:
            return _present(folder, filenames)
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import tqdm

        silent = type("Silent", (tqdm,), dict.fromkeys(("display", "close"), lambda *_, **__: None))
        with self._asking("files") as access:
            try:
                folder = Path(snapshot_download(str(self), allow_patterns=[*filenames], tqdm_class=silent, **access))
            except errors.LocalEntryNotFoundError as error:
                if not _plain_404(error):
                    raise
        # With no list of files, the client gives whatever is cached: perhaps only what `find` has fetched.
        if folder and ((found := _present(folder, filenames)).keys() - _FETCHED_ALONE or not self._is_unlisted()):
            return found
        return {name: path for name in filenames if (path := self.find(name))}

    def _is_unlisted(self) -> bool:
        """Whether the server is a mirror that serves files but no list of them."""
        from huggingface_hub import errors, list_repo_files

        try:
            list_repo_files(str(self), revision=self.revision, token=self.token)
        except Exception as error:  # The HTTP client's errors share no base with the Hub's.
            return type(error) is errors.HfHubHTTPError and _plain_404(error)
        return False

    def has(self, filename: str) -> bool:
        """It downloads nothing."""
        if self.folder:
            return self.find(filename) is not None
        from huggingface_hub import file_exists

        with self._asking(filename):
            try:
                return file_exists(str(self), filename, revision=self.revision, token=self.token)
            except Exception as error:  # The HTTP client's errors share no base with the Hub's.
                return not _plain_404(error) and self._cached(filename, error) is not None

    def _cached(self, filename: str, failure: Exception) -> Path | None:
        """The cache's answer when the Hub gave none. Raises `failure` if the model, or a file it lists, isn't there."""
        from huggingface_hub import errors, snapshot_download

        access: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir, "local_files_only": True}
        try:
            path = Path(snapshot_download(str(self), allow_patterns=[filename], **access), filename)
        except errors.LocalEntryNotFoundError:
            raise failure from None
        return path if path.is_file() else None

    def json(self, filename: str) -> Json | None:
        return read_json(path) if (path := self.find(filename)) else None

    def config(self) -> Json:
        if (values := self.json("config.json")) is not None:
            return values
        if self.has("adapter_config.json"):
            raise FileNotFoundError(f"{self} holds an adapter: give it as model.adapter, beside its base model")
        raise self._no_model()

    def _no_model(self) -> FileNotFoundError:
        where = "" if self.folder else " is not a folder, and on the Hub or in its cache it"
        return FileNotFoundError(f"{self}{where} has no config.json, so it is not a Hugging Face model")

    @contextmanager
    def _asking(self, wanted: str) -> Iterator[dict[str, Any]]:
        """Gives the client's options, and turns each of its errors into an `OSError` with a cure."""
        from huggingface_hub import errors

        try:
            yield {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}
        except Exception as error:  # The HTTP client's errors share no base with the Hub's.
            cause, log_in = " ".join(str(error).split()), "set HF_TOKEN or loader.token, or run `hf auth login`"
            match error:
                case errors.GatedRepoError():
                    raise PermissionError(f"{self} is gated: accept its terms on the Hub, then {log_in}") from error
                case errors.LocalEntryNotFoundError():
                    why = f"or in the Hub's cache, and the Hub is out of reach. Its {wanted} can't be had: {cause}"
                case errors.RepositoryNotFoundError() | errors.HFValidationError():
                    why = f"or a model on the Hub. For a private one, {log_in}"
                case errors.RevisionNotFoundError():
                    why = f"here, and on the Hub it has no revision {self.revision}"
                case _:
                    raise OSError(f"Can't fetch the {wanted} of {self} from the Hub: {cause}") from error
            raise FileNotFoundError(f"{self} is not a folder {why}") from error


def _present(folder: Path, filenames: Sequence[str]) -> dict[str, Path]:
    return {name: folder / name for name in filenames if (folder / name).is_file()}


def _plain_404(error: Exception) -> bool:
    """A mirror says that a file is absent without the Hub's error code, which the client takes for an outage."""
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def read_json(path: Path) -> Json:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise BadFileError(f"{path} must hold a JSON object")
    return values


def read_hf_config(name_or_path: str | os.PathLike[str], **access: Any) -> Json:
    """A model's config.json, which may be named itself. `access` are revision, token and cache_dir."""
    path = Path(name_or_path).expanduser()
    return read_json(path) if path.suffix == ".json" and path.is_file() else ModelFiles(name_or_path, **access).config()


def dataset_commit(name: str, token: str | None, revision: str | None = None) -> str | None:
    """The commit that a data set's revision, by default its newest, means now; None if the Hub doesn't tell."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import dataset_info

    try:
        return dataset_info(name, revision=revision, token=token, timeout=10).sha
    except Exception:  # The HTTP client's errors share no base with the Hub's.
        return None
