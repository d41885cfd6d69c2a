"""Data sources and chat templates, which all three peers name in much the same way."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from glob import glob
from pathlib import Path
from typing import Any

from easydel.infra.etils.text import SAMPLE_BYTES, detect_encoding

from ..problems import shown
from ..schema.sources import FILE_TYPES
from .rules import Draft, Unsupported, items, text

Inform = dict[str, Any]

SPEAKERS = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "system": ("system",),
    "tool": ("tool", "function", "observation", "function_response"),
    "function": ("function_call",),
}
_PARTS = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
}


def _turns(start: str, opening: str, closing: str) -> str:
    def opened(role: str) -> str:
        return opening.replace("ROLE", role)

    turn = opened("{{ message.role }}") + "{{ message.content" + closing
    return (
        f"{start}{{% for message in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opened('assistant')}{{% endif %}}"
    )


# Base models are often tuned in these two formats, and have no template of their own.
TEMPLATES = {
    "chatml": _turns("", "<|im_start|>ROLE\n", " }}<|im_end|>\n"),
    "llama3": _turns("{{ bos_token }}", "<|start_header_id|>ROLE<|end_header_id|>\n\n", " | trim }}<|eot_id|>"),
}


def use_template(draft: Draft, template: str) -> None:
    by_a_source = len(draft.sources.get("model.chat_template", ())) > 1
    if by_a_source and draft.values["model.chat_template"] != template:
        raise Unsupported("a run has one chat template, and an earlier source names another")
    draft.put("model.chat_template", template)


def named_template(draft: Draft, value: Any) -> None:
    if (name := text(value)) in TEMPLATES:
        use_template(draft, TEMPLATES[name])
    else:
        draft.note(f"the model's own template stands in for {shown(name)}; if it has none, set model.chat_template")


def source(path: Any, files: Any = None, **keys: Any) -> Inform:
    """The inform for what `datasets.load_dataset` would be given, or for a local file."""
    path, inform = text(path), {key: text(value) for key, value in keys.items() if value is not None}
    if inform.get("split") == "train":
        del inform["split"]
    if any("://" in name for name in (path, *_listed(files or []))):  # It may hold a token, so it isn't shown.
        raise Unsupported("is a URL; download the files, or name a data set on the Hub")
    if files is not None:
        if path not in FILE_TYPES and not os.path.isdir(path) and not all(map(os.path.exists, _listed(files))):
            raise Unsupported("single files of a Hub data set can't be chosen; download them")
        return {"data_files": _within(path, files), **inform}
    if os.path.isdir(path) and ("name" in inform or os.path.exists(os.path.join(path, "README.md"))):
        return {"type": os.path.join(os.curdir, path), **inform}  # Its card may say where the splits are.
    if re.fullmatch(r"[\w-]+", path) and not os.path.exists(path):
        raise Unsupported(f"{shown(path)} is no folder here; name a data set on the Hub with its owner, as owner/name")
    named_as_file = FILE_TYPES.keys() & os.path.basename(path).lower().split(".")[1:]
    is_local = named_as_file or os.path.exists(path) or path.count("/") != 1 or path.startswith((".", "/", "~"))
    return {"data_files" if is_local else "type": path, **inform}


def _listed(files: Any) -> list[str]:
    return [text(one) for group in (files.values() if isinstance(files, dict) else [files]) for one in items(group)]


def _within(folder: str, files: Any) -> Any:
    if isinstance(files, dict):
        return {split: _within(folder, group) for split, group in files.items()}
    if isinstance(files, list):
        return [_within(folder, text(one)) for one in files]
    name = text(files)
    return name if folder in FILE_TYPES or os.path.exists(name) else os.path.join(folder, name)


def add(draft: Draft, inform: Inform) -> None:
    if "data_files" in inform and not all(glob(os.path.expanduser(one)) for one in _listed(inform["data_files"])):
        draft.note(f"{', '.join(_listed(inform['data_files']))} isn't here; paths start from the working folder")
    draft.sources[f"mixture.informs[{len(draft.informs)}]"] = draft.key
    draft.values["mixture.informs"] = [*draft.informs, inform]


def hold_out(draft: Draft, held: Inform) -> None:
    """Our held-out rows belong to a source of training rows, and are read as those are."""
    alike = ("type", "name", "revision", "format_fields", "content_field")
    for inform in draft.informs:
        if any(inform.get(key) != held.get(key) for key in alike) or {"eval_files", "eval_split"} & {*inform}:
            continue
        if "data_files" in held:
            inform["eval_files"] = held["data_files"]
        if "split" in held or "data_files" not in held:
            inform["eval_split"] = held.get("split", "train")
        return
    raise Unsupported("held-out data needs a training source of its own with the same columns and, on the Hub, id")


def rename(inform: Inform, columns: Mapping[str, Any]) -> None:
    """`columns` has the data's name for each of ours."""
    moved = {text(theirs): ours for ours, theirs in columns.items() if theirs not in (None, ours)}
    if moved.get("conversations") == "messages":
        del moved["conversations"]
    if moved:
        inform["format_fields"] = inform.get("format_fields", {}) | moved


def check_spelling(part: str, spellings: Any) -> None:
    """`part` is a key of a message, or a speaker. The usual names for each need no setting."""
    known = (_PARTS | SPEAKERS).get(part, (part,))
    if strange := [one for one in map(text, items(spellings)) if one.lower() not in known]:
        raise Unsupported(f"{shown(strange[0])} isn't read as {part}; respell it in the data as {' or '.join(known)}")


def first_row(inform: Inform) -> dict[str, Any] | None:
    """That of a local JSON or CSV file, if it can be seen at a glance."""
    files = inform.get("data_files", inform.get("type", ""))
    for name in map(os.path.expanduser, _listed(files)[:1]):
        found = sorted(glob(os.path.join(name, "**", "*.*") if os.path.isdir(name) else name, recursive=True))
        for path in (Path(one) for one in found if FILE_TYPES.get(one.rpartition(".")[2].lower()) in ("json", "csv")):
            try:
                return _first_row(path)
            except (OSError, ValueError, csv.Error, RecursionError):
                return None  # `easydel data` says what is wrong with it.
    return None


def _first_row(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        raw = file.read(SAMPLE_BYTES)
    start = raw.decode(detect_encoding(raw, path, "save it as UTF-8"), "replace")
    if FILE_TYPES[suffix := path.suffix[1:].lower()] == "csv":
        return next(csv.DictReader(io.StringIO(start), delimiter="\t" if suffix == "tsv" else ","), None)
    row = json.JSONDecoder().raw_decode(start.lstrip("[ \t\r\n"))[0]
    return row if isinstance(row, dict) else None


def leave_out(inform: Inform, columns: Iterable[str]) -> None:
    """Keeps us from reading those of `columns` that the data is seen to have."""
    seen = first_row(inform) or {}
    renamed = inform.get("format_fields", {})
    if unused := {name: "unused" for name in columns if name in seen and name not in renamed}:
        inform["format_fields"] = renamed | unused
