"""An export's way to the Hugging Face Hub."""

import glob
import logging
import os
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from easydel.core.hypergraph import find_checkpoint
from easydel.infra.base_module.text.tokenizer import ALL_FILES
from easydel.infra.factory.hub import read_json
from easydel.trainers.data.kinds import recipe
from easydel.trainers.run.folder import is_run_folder, read_config
from easydel.trainers.shipping.card import CARD, CARDS, is_unedited
from easydel.trainers.shipping.export_folder import ADAPTER_FILES, MAIN_FILES, OVERRIDING, export_is_current, read_mark
from easydel.trainers.shipping.staging import files_in
from easydel.trainers.wording import shortened

logger = logging.getLogger(__name__)

_MODEL_FILES = (*ALL_FILES, *OVERRIDING, *ADAPTER_FILES, *MAIN_FILES.values(), *recipe.FILES)
_MESSAGE = "Upload a model trained with easydel"


def push(folder: str | os.PathLike[str], repo: str, *, public: bool = False, token: str | None = None) -> str:
    """Uploads an export, an adapter, a GGUF file, or the export of a run folder, and gives the repository's URL.

    A new repository is private unless `public`, and one that is public already needs `public` too.
    """
    validate_repo_id(repo)
    path = Path(folder).expanduser()
    is_gguf = path.is_file() and path.suffix.lower() == ".gguf"
    path = path if is_gguf else _export_in(path)
    files = [path.name] if is_gguf else _files(path)
    if not (token := token or get_token()):
        raise PermissionError("Pushing needs a token that may write: run `hf auth login`, or set HF_TOKEN.")
    try:
        return _upload(HfApi(token=token), path, files, repo, public)
    except (OSError, ValueError):
        raise
    except Exception as error:  # The HTTP client's errors share no base with the Hub's.
        raise ConnectionError(
            f"Can't push to {repo}: {error}. The same command again sends what is missing."
        ) from error


def _upload(api: HfApi, path: Path, files: list[str], repo: str, public: bool) -> str:
    url = api.create_repo(repo, private=not public, exist_ok=True)
    found = api.model_info(repo := url.repo_id)
    if not (public or found.private):
        raise PermissionError(f"{repo} is public. Add --public to publish this model there, or name another.")
    if public and found.private:
        logger.warning("%s exists and is private. It stays so, until you change that in its settings.", repo)
    if path.is_file():
        api.upload_file(repo_id=repo, path_or_fileobj=path, path_in_repo=path.name, commit_message=_MESSAGE)
        return str(url)
    has_card = any(file.rfilename == CARD for file in found.siblings or ())
    if has_card and is_unedited(path / CARD) and not _has_our_card(api, repo):
        logger.warning("The %s of %s was written or edited there, so it stays as it is.", CARD, repo)
        files = [name for name in files if name != CARD]
    api.upload_folder(
        repo_id=repo,
        folder_path=path,
        commit_message=_MESSAGE,
        allow_patterns=list(map(glob.escape, files)),
        delete_patterns=list(OVERRIDING) if "config.json" in files else None,
    )
    return str(url)


def _has_our_card(api: HfApi, repo: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return is_unedited(Path(api.hf_hub_download(repo, CARD, cache_dir=scratch)))


def _export_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Name an export, an adapter, a run folder or a GGUF file.")
    if not is_run_folder(folder):
        return folder
    if read_config(folder)["trainer"].get("export_format") == "adapter":
        saved = find_checkpoint(folder)
        result, is_current = folder / "adapter", saved is None or saved.finished
    else:
        result, is_current = folder / "export", export_is_current(folder, exact=False)
    if not (is_current and result.is_dir()):
        raise FileNotFoundError(
            f"The run in {folder} has no export of its newest checkpoint: `easydel export` it, and push that."
        )
    return result


def _files(folder: Path) -> list[str]:
    """Only a model's own and its card: the user may keep anything beside them."""
    present = sorted(name for name in files_in(folder) if not any(part.startswith(".") for part in name.split("/")))
    own = read_mark(folder).get("files") or _MODEL_FILES
    files = [name for name in present if any(fnmatchcase(name, one) for one in (*own, *CARDS))]
    has_weights = any(name.endswith((".safetensors", ".gguf")) for name in files)
    if not (has_weights and {*MAIN_FILES.values()} & {*files}):
        raise FileNotFoundError(f"{folder} holds no model. Name an export, an adapter, a run folder or a GGUF file.")
    if others := [name for name in present if name not in files]:
        logger.warning("These are not the model's own files, and are not sent: %s", shortened(others))
    for name in (name for name in files if name.endswith("adapter_config.json")):
        if (base := read_json(folder / name).get("base_model_name_or_path")) and os.path.exists(base):
            logger.warning("%s names its base by a local path, %s. That path will be seen there.", name, base)
    return files
