"""An export's way to the Hugging Face Hub."""

import glob
import logging
import os
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from easydel.infra.factory.hub import read_json
from easydel.trainers.run.folder import is_run_folder, read_config
from easydel.trainers.shipping.card import CARDS
from easydel.trainers.shipping.export_folder import MAIN_FILES, OVERRIDING, export_is_current, read_mark
from easydel.trainers.shipping.staging import files_in

logger = logging.getLogger(__name__)


def push(folder: str | os.PathLike[str], repo: str, *, public: bool = False, token: str | None = None) -> str:
    """Uploads an export, an adapter, or the export of a run folder, and gives the repository's URL.

    A new repository is private unless `public`, and one that is public already needs `public` too.
    """
    validate_repo_id(repo)
    folder = _export_in(Path(folder).expanduser())
    files = _files(folder)
    if not (token := token or get_token()):
        raise PermissionError("Pushing needs a token that may write: run `hf auth login`, or set HF_TOKEN.")
    try:
        return _upload(HfApi(token=token), folder, files, repo, public)
    except (OSError, ValueError):
        raise
    except Exception as error:  # The HTTP client's errors share no base with the Hub's.
        raise ConnectionError(
            f"Can't push to {repo}: {error}. The same command again sends what is missing."
        ) from error


def _upload(api: HfApi, folder: Path, files: list[str], repo: str, public: bool) -> str:
    url = api.create_repo(repo, private=not public, exist_ok=True)
    is_private = api.model_info(url.repo_id).private
    if not (public or is_private):
        raise PermissionError(f"{url.repo_id} is public. Add --public to publish this model there, or name another.")
    if public and is_private:
        logger.warning("%s exists and is private. It stays so, until you change that in its settings.", url.repo_id)
    api.upload_folder(
        repo_id=url.repo_id,
        folder_path=folder,
        commit_message="Upload a model trained with easydel",
        allow_patterns=list(map(glob.escape, files)),
        delete_patterns=list(OVERRIDING) if "config.json" in files else None,
    )
    return str(url)


def _export_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Name an export, an adapter or a run folder.")
    if not is_run_folder(folder):
        return folder
    if read_config(folder)["trainer"].get("export_format") == "adapter":
        return folder / "adapter"
    if not export_is_current(folder, exact=False):
        raise FileNotFoundError(
            f"The run in {folder} has no export of its newest checkpoint: `easydel export` it first."
        )
    return folder / "export"


def _files(folder: Path) -> list[str]:
    """Of an export, only its own and its card: the user may keep anything beside them."""
    present = [name for name in files_in(folder) if not any(part.startswith(".") for part in name.split("/"))]
    listed = read_mark(folder, verify=False).get("files")
    files = [name for name in present if listed is None or name in listed or name in CARDS]
    if not any(name in MAIN_FILES.values() or name.endswith(".gguf") for name in files):
        raise FileNotFoundError(f"{folder} holds no model: it has no config.json, adapter_config.json or GGUF file.")
    for name in (name for name in files if name.endswith("adapter_config.json")):
        if (base := read_json(folder / name).get("base_model_name_or_path")) and os.path.exists(base):
            logger.warning("%s names its base by a local path, %s, which will be uploaded too.", name, base)
    return files
