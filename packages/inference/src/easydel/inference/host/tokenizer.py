"""The tokenizer that a config names."""

import re
import string
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from easydel.infra.base_module.text import RULES, Tokenizer
from easydel.infra.base_module.text.tokenizer import ALL_FILES, VOCABULARIES
from easydel.infra.elarge_model.runs import declared_model
from easydel.infra.elarge_model.schema import LoaderSettings, ModelSettings
from easydel.infra.factory.hub import ModelFiles

from .cache import cache_folder, cached, digest, file_digest


def load_tokenizer(
    model: ModelSettings | Mapping[str, Any],
    loader: LoaderSettings | Mapping[str, Any] | None = None,
    rules: int | None = None,
) -> Tokenizer:
    """Load the tokenizer that a config's `model` section names, from a folder or the Hugging Face Hub."""
    given = dict(declared_model(model) if isinstance(model, ModelSettings) else model) | dict(loader or {})
    keys = "tokenizer", "chat_template", "special_tokens", "processor_kwargs", "revision", "token", "cache_dir"
    options: dict[str, Any] = {key: given.get(key) for key in (*keys, "chat_template_kwargs", "chat_template_date")}
    return Tokenizer.from_pretrained(given["name_or_path"], convert=_convert, rules=rules or RULES, **options)


def _convert(name: str, files: Mapping[str, Path]) -> dict[str, Path]:
    """Older models have a bare vocabulary. transformers makes a tokenizer.json of it, once."""

    def build(folder: Path) -> None:
        if find_spec("transformers") is None:
            raise ImportError(f"{name} has no tokenizer.json. To make one: pip install 'easydel-inference[convert]'")
        from transformers import AutoTokenizer, SiglipTokenizer

        vocabulary = next(files[file] for file in VOCABULARIES if file in files)
        try:
            tokenizer = AutoTokenizer.from_pretrained(vocabulary.parent, trust_remote_code=False)
        except Exception as error:  # The readers of vocabularies share no narrower one.
            raise ValueError(
                f"transformers can't make a tokenizer of {vocabulary}. If it is damaged, download or copy it again; "
                f"or set model.tokenizer to a model that has a tokenizer.json. The cause: {error}"
            ) from error
        tokenizer.save_pretrained(folder)
        if isinstance(tokenizer, SiglipTokenizer):
            _siglip(vocabulary.parent, tokenizer.do_lower_case).save(str(folder / "tokenizer.json"))
        if not (folder / "tokenizer.json").is_file():
            raise ValueError(f"{name} has no tokenizer.json, and transformers can't make one; set model.tokenizer")

    key = digest({file: file_digest(path) for file, path in files.items()})
    return ModelFiles(cached(cache_folder() / "tokenizers" / key, build)).find_all(ALL_FILES)


def _siglip(folder: Path, lower: bool) -> tokenizers.Tokenizer:
    """transformers has no tokenizer.json for SigLIP. It is T5's, on text without punctuation."""
    from transformers import T5Tokenizer

    backend = T5Tokenizer.from_pretrained(folder, extra_ids=0).backend_tokenizer
    punctuation = normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), "")
    steps = [normalizers.Lowercase() if lower else None, punctuation, backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend
