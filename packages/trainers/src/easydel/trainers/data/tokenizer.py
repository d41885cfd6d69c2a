"""The tokenizer that a config names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydel.infra.base_module.text import ChatTemplate, Tokenizer
from easydel.infra.base_module.text.tokenizer import FILES, MODEL_FILES, PROCESSOR_FILES, VOCABULARIES
from easydel.trainers.data.cache import cache_folder, cached, digest, file_digest


def load_tokenizer(model: Mapping[str, Any], loader: Mapping[str, Any] | None = None) -> Tokenizer:
    """Load the tokenizer that a config's `model` section names, from a folder or the Hugging Face Hub."""
    name = str(model["name_or_path"])
    files = _fetch(name, model.get("revision"), loader or {})
    if model.get("tokenizer") and str(model["tokenizer"]) != name:
        name = str(model["tokenizer"])
        kept = {file: path for file, path in files.items() if file in MODEL_FILES or "processor" in file}
        files = _fetch(name, None, loader or {}) | kept
    if "tokenizer.json" not in files and any(file in files for file in VOCABULARIES):
        files |= _convert(name, files)
    if model.get("processor_kwargs") and not any(file in files for file in PROCESSOR_FILES):
        raise ValueError(f"model.processor_kwargs is set, but {name} has no processor for images or audio")
    if template := _template_text(model.get("chat_template"), loader or {}):
        try:
            ChatTemplate(template, {}, (), ())  # Otherwise the first row would be blamed.
        except ValueError as error:
            raise ValueError(f"model.chat_template: {error}") from None
    return Tokenizer(name, files, template, model.get("processor_kwargs"))


def _fetch(name: str, revision: str | None, loader: Mapping[str, Any]) -> dict[str, Path]:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        try:
            folder = Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*FILES, *MODEL_FILES],
                    token=loader.get("token"),
                    cache_dir=loader.get("cache_dir"),
                    tqdm_class=type("Silent", (tqdm,), {"display": lambda *_, **__: None}),
                )
            )
        except Exception as error:  # The Hub's errors share no base class with its HTTP client's.
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(f"{name} is neither a folder nor a model that the Hub serves: {cause}") from None
    return _listing(folder)


def _listing(folder: Path) -> dict[str, Path]:
    return {file: folder / file for file in (*FILES, *MODEL_FILES) if (folder / file).is_file()}


def _convert(name: str, files: Mapping[str, Path]) -> dict[str, Path]:
    """Older models have a bare vocabulary. transformers makes a tokenizer.json of it, once."""

    def build(folder: Path) -> None:
        from transformers import AutoTokenizer

        source = next(files[file] for file in VOCABULARIES if file in files).parent
        AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)
        if not (folder / "tokenizer.json").is_file():
            raise ValueError(f"{name} has no tokenizer.json, and transformers can't make one; set model.tokenizer")

    key = digest({file: file_digest(path) for file, path in files.items()})
    return _listing(cached(cache_folder() / "tokenizers" / key, build))


def _template_text(setting: str | None, loader: Mapping[str, Any]) -> str | None:
    """`model.chat_template` is a template, a file that holds one, or a model that has one."""
    if not setting or "{{" in str(setting) or "{%" in str(setting):
        return setting
    if (path := Path(setting).expanduser()).is_file():
        return path.read_text(encoding="utf-8-sig")
    if path.suffix in (".jinja", ".j2", ".txt"):
        raise FileNotFoundError(f"model.chat_template: {setting} does not exist")
    return Tokenizer(str(setting), _fetch(str(setting), None, loader)).template().source
