"""A classifier's labels: one class, any number of classes, or numbers. The names are transformers' `problem_type`."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.inputs import filled_text
from easydel.trainers.data.sources.columns import LABEL, Columns, as_text, describe, find, is_blank
from easydel.trainers.data.sources.readers import Row

SINGLE, MULTI, REGRESSION = PROBLEMS = "single_label_classification", "multi_label_classification", "regression"

# A whole number is text, like a class's name. Only a number with a fraction is a float.
Label = str | float | list[str | float]

# Integer labels are class numbers unless they are too large for that, like years or postcodes.
_MOST_NUMBERED_CLASSES = 1000
_LONGEST_LIST = 2**20  # in characters, of a cell that holds a list as text
_LIST = re.compile(r"""\s*\[\s*((["'\d.-]|([Tt]rue|[Ff]alse)\b).*)?\]\s*""", re.DOTALL)
_ITEM = re.compile(r"""'[^']*'|"[^"]*"|\S+""")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WHOLE = re.compile(r"(-?\d+)(\.0*)?")
_CURE = "or set model.extra_kwargs.problem_type"


def declared_problem(hf_config: Json) -> str | None:
    if (problem := hf_config.get("problem_type")) not in (None, *PROBLEMS):
        raise ValueError(f"the model's problem_type is {problem!r}, which is none of {', '.join(PROBLEMS)}")
    return problem or (REGRESSION if hf_config.get("num_labels") == 1 else None)


def label_column(columns: Columns) -> str | None:
    """`score` never stands in for an empty label, since beside one it means something else."""
    return find(columns, LABEL) or find(columns, ["score"])


def read_class(columns: Columns, name: str, row: Row) -> str:
    label = filled_text(columns, name).strip()
    if isinstance(columns[name], list) or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label):
        raise ValueError(f"{name!r} must be one class, by name or number, not {columns[name]!r}")
    if not (number := _WHOLE.fullmatch(label)):
        return label
    if row.classes and not 0 <= int(number[1]) < len(row.classes):
        raise ValueError(f"the label {label} is none of the data set's {len(row.classes)} classes")
    return row.classes[int(number[1])] if row.classes else number[1]


def read_label(columns: Columns, name: str, row: Row, problem: str | None) -> Label:
    """With no `problem`, whatever the cell holds."""
    cell = columns[name]
    if problem == SINGLE:
        return read_class(columns, name, row)
    if (items := _items(cell, name)) is None and problem == MULTI:
        items = [] if is_blank(cell) else _parts(as_text(cell, name))
    label = [_item(item, name, row) for item in items] if items is not None else _item(cell, name, row)
    if problem == REGRESSION and not _are_numbers(label):
        raise ValueError(f"{name!r} must be a number for a regression, not {describe(cell)}; mend it, {_CURE}")
    return label


def notes_of(label: Label) -> dict[str, Any]:
    """What `Head.fitting` needs to know of a label. Fractions aren't kept, since no two may be alike."""
    if isinstance(label, list):
        if not any(isinstance(item, float) for item in label):
            return {"list": tuple(label)}
        return {"fractions": len(label), "shares": _are_numbers(label) and all(0 <= float(one) <= 1 for one in label)}
    return {"fraction": True} if isinstance(label, float) else {"label": label}


@dataclass(frozen=True)
class Head:
    """What a classifier's outputs mean."""

    problem: str
    names: list[str]
    flags: bool = True
    """Whether a list such as [0, 1] has a flag for each class, rather than the numbers of those that apply."""

    @classmethod
    def of_model(cls, hf_config: Json) -> Self:
        names = _own_names(hf_config) or ["LABEL_0", "LABEL_1"]
        return cls(declared_problem(hf_config) or (REGRESSION if len(names) == 1 else SINGLE), names)

    @classmethod
    def fitting(cls, notes: Mapping[str, set[Any]], hf_config: Json, problem: str | None) -> Self:
        """The head for labels with these notes. It keeps the model's where they fit that, so that it stays of use."""
        own, single, lists = _own_names(hf_config), notes.get("label", set()), notes.get("list", set())
        widths = {*map(len, lists), *notes.get("fractions", ())}
        if not problem and not single <= set(own):
            _refuse_ambiguous(single)
        problem = problem or (MULTI if widths else REGRESSION if "fraction" in notes else SINGLE)
        if problem == REGRESSION:
            if word := next((label for label in sorted(single) if not _are_numbers(label)), None):
                cure = f"with model.extra_kwargs.problem_type: {REGRESSION}, its row is named and can be skipped"
                raise ValueError(f"some labels have fractions, as in a regression, but {word!r} is no number; {cure}")
            names = _columns(widths | ({1} if single or "fraction" in notes else set()) or {len(own) or 1}, own)
        elif "fraction" in notes:
            raise ValueError(f"some labels are lists, and others numbers with fractions; mend them, {_CURE}")
        elif False in notes.get("shares", ()):
            raise ValueError(f"a list with fractions must have a share from 0 to 1 for each class; mend it, {_CURE}")
        elif "fractions" in notes and (single or (lists and not _are_flags(lists))):
            raise ValueError("some labels have a share for each class, and others name classes; write them one way")
        elif "fractions" in notes or (lists and not single and _are_flags(lists)):
            names = _columns(widths, own)
        else:
            names = _classes({*single, *(label for labels in lists for label in labels)}, own, notes.get("classes", ()))
        if not names:
            raise ValueError("a stream can't be searched for its labels; set model.extra_kwargs.id2label")
        if len(names) < 2 and problem == SINGLE:
            raise ValueError(f"the only class is {names[0]!r}, but a classifier needs two or more")
        if (count := hf_config.get("num_labels")) not in (None, len(names)):
            raise ValueError(f"the data has {len(names)} classes, but num_labels is {count}; remove it")
        return cls(problem, names)

    def reading(self, notes: Mapping[str, set[Any]]) -> Self:
        """The same head, for labels with these notes."""
        lists = notes.get("list")
        return replace(self, flags=not notes.get("label") and (not lists or _are_flags(lists)))

    def encode(self, label: Label) -> np.ndarray:
        """As transformers takes it: a class's number, or a float for each output."""
        items, width = label if isinstance(label, list) else [label], len(self.names)
        if self.problem == SINGLE:
            if not isinstance(label, str):
                raise ValueError(f"the label must be one class, by name or number, not {label!r}; mend it, {_CURE}")
            return np.array(self._index(label), np.int32)
        are_flags = self.flags and _are_flags([items]) and (len(items) == width or len(set(items)) < len(items))
        if self.problem == MULTI and not are_flags and not any(isinstance(item, float) for item in items):
            return np.isin(np.arange(width), [self._index(str(item)) for item in items]).astype(np.float32)
        if len(items) != width or not _are_numbers(items):
            raise ValueError(f"the label must have a number for each of the model's {width} outputs, not {label!r}")
        values = np.array(items, np.float32)
        if self.problem == MULTI and not 0 <= values.min() <= values.max() <= 1:
            raise ValueError(f"the label {label!r} must be within 0 and 1 for each class; mend it, {_CURE}")
        return values

    @property
    def blank(self) -> np.ndarray:
        """The label of a row that only pads a batch."""
        return np.zeros((), np.int32) if self.problem == SINGLE else np.zeros(len(self.names), np.float32)

    @property
    def summary(self) -> str:
        """What the labels were taken for."""
        count = len(self.names)
        if self.problem == REGRESSION:
            return f"a regression, on {'one number' if count == 1 else f'{count} numbers'} a row"
        return f"{'one' if self.problem == SINGLE else 'any'} of {count} classes ({self._listed})"

    @property
    def _listed(self) -> str:
        return ", ".join(name[:40] for name in self.names[:10]) + ", ..." * (len(self.names) > 10)

    @cached_property
    def _indices(self) -> dict[str, int]:
        numbers = {str(index): index for index in range(len(self.names))}
        return numbers | {name.casefold(): index for index, name in enumerate(self.names)}

    def _index(self, label: str) -> int:
        if label.casefold() not in self._indices:
            cure = "mend it, or set model.extra_kwargs.id2label"
            raise ValueError(f"the label {label!r} is none of the model's ({self._listed}); {cure}")
        return self._indices[label.casefold()]


def _items(cell: Any, name: str) -> Sequence[Any] | None:
    """Those of a list, which a table holds as JSON or as Python prints it."""
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        if len(cell) > _LONGEST_LIST:
            raise ValueError(f"{name!r} is a list of more than {_LONGEST_LIST:,} characters")
        try:
            cell = _parsed(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"{name!r} must be a list or hold one as JSON, not {describe(cell)}") from None
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return [int(one) if isinstance(one, bool) else one for one in cell] if isinstance(cell, list | tuple) else None


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    # NumPy prints no commas between the items.
    return ast.literal_eval(text if "," in text else ",".join(_ITEM.findall(text[1:-1])).join("[]"))


def _parts(text: str) -> list[str]:
    """The classes in `a, b`, `a; b` or `a|b`, with or without brackets around them."""
    text = text.strip()
    parts = re.split("[,;|]", text[1:-1] if text[:1] + text[-1:] in ("[]", "()", "{}") else text)
    return [name for part in parts if (name := part.strip().strip("\"'"))]


def _refuse_ambiguous(labels: set[str]) -> None:
    """Taken for names, these would train a classifier that means nothing."""
    cure = f"set model.extra_kwargs.problem_type to {MULTI} if so, or to {SINGLE}"
    if all(re.fullmatch(r"-?\d+(,\d+)*", label) for label in labels) and (
        number := min((label for label in labels if "," in label), default=None)
    ):
        problem = f"the label {number!r} may be a number: write it with a decimal point and no comma"
        raise ValueError(f"{problem}. It may also be several classes: {cure}")
    parts = {label: _parts(label) for label in sorted(labels)}
    alone = {names[0] for names in parts.values() if len(names) == 1}
    if several := next((label for label, names in parts.items() if len(names) > 1 and alone >= set(names)), None):
        raise ValueError(f"the label {several!r} may be several classes, since each is a label too: {cure}")


def _item(value: Any, name: str, row: Row) -> str | float:
    text = filled_text({name: value}, name).strip()
    has_fraction = _NUMBER.fullmatch(text) and _are_numbers(text) and not float(text).is_integer()
    return float(text) if has_fraction else read_class({name: value}, name, row)


def _are_numbers(label: Label) -> bool:
    try:
        return bool((np.abs(np.array(label, float)) <= np.finfo(np.float32).max).all())
    except ValueError:
        return False


def _are_flags(lists: Collection[Sequence[str | float]]) -> bool:
    """Whether they have a 0 or a 1 for each class, rather than name the classes that apply."""
    widths = set(map(len, lists))
    return len(widths) == 1 and min(widths) > 1 and all({*flags} <= {"0", "1"} for flags in lists)


def _own_names(hf_config: Json) -> list[str]:
    id2label = hf_config.get("id2label") or {}
    own = [str(id2label[key]) for key in sorted(id2label, key=int)]
    count = hf_config.get("num_labels") or len(own)
    return own if len(own) == count else [str(index) for index in range(count)]


def _columns(widths: set[int], own: list[str]) -> list[str]:
    if len(widths) > 1 or 0 in widths:
        raise ValueError(f"each label must have as many numbers as the others, not from {min(widths)} to {max(widths)}")
    return own if {len(own)} == widths else [str(index) for index in range(max(widths))]


def _classes(seen: set[str], own: list[str], of_sources: Collection[Sequence[str]]) -> list[str]:
    labels = {label.casefold(): label for label in sorted(seen, reverse=True)}
    numbers = [int(label) for label in labels] if all(map(str.isdecimal, labels)) else []
    highest = max(numbers, default=_MOST_NUMBERED_CLASSES + len(own))
    named = [list(names) for names in (own, *sorted(map(tuple, of_sources))) if names]
    if fitting := [names for names in named if labels.keys() <= set(map(str.casefold, names))]:
        return fitting[0]
    if highest < len(own):
        return own
    if highest < _MOST_NUMBERED_CLASSES:
        return [str(index) for index in range(max(highest + 1, 2))]
    return [labels[key] for key in sorted(labels)]
