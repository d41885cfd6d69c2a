"""Runs a peer's rules over its config, and checks the result as `validate` would."""

from dataclasses import dataclass, replace
from typing import Any

from ..compat.peers import peer_of
from ..files.document import Document, read_mapping
from ..problems import MAX_SUGGESTIONS, Problem, did_you_mean, dotted
from ..schema.registry import catalog
from ..validation import inspect_config
from ..values import plain
from . import trl_rewards
from .axolotl import AXOLOTL
from .llama_factory import LLAMA_FACTORY
from .rules import Dialect, Draft, NoEffect, Unsupported, prompt_room
from .trl import TRL, guess_method

DIALECTS = {dialect.name.lower(): dialect for dialect in (AXOLOTL, LLAMA_FACTORY, TRL)}

# Several rules compare the values of these keys with names.
_NAMED = ("rl", "stage", "finetuning_type", "mix_strategy", "optim", "optimizer", "dtype", "torch_dtype", "bf16")


@dataclass
class Conversion:
    """Every key of the file is in `config`, or among `no_effect` or `unsupported`. `notes` say what still differs."""

    peer: str
    config: dict[str, Any]
    no_effect: list[str]
    unsupported: list[Problem]
    notes: list[Problem]


def convert(
    location: str, devices: int | None = None, peer: str | None = None, method: str | None = None
) -> Conversion:
    """`devices` is how many the peer ran on. `peer` and TRL's `method` are worked out from the file unless given."""
    parsed = read_mapping(location)  # Of a repeated key the last value counts, as it does for the peers.
    written = plain(parsed.data)
    if not (peer := peer or peer_of(written)):
        ours = isinstance(written.get("model"), dict)
        why = "is one of ours already" if ours else "is none of theirs by its keys; pass --from"
        raise ValueError(f"convert reads the configs of Axolotl, LLaMA-Factory and TRL, and {location} {why}")
    dialect = DIALECTS[peer.lower()]
    if method and dialect is not TRL:
        raise ValueError(f"--method is for TRL's configs; one of {dialect.name}'s names its own")
    draft = Draft({key: value for key, value in written.items() if value is not None}, location, devices)
    draft.no_effect = [(key,) for key in written if key not in draft.given]
    if dialect is TRL:
        draft.method = method or guess_method(draft)
        if ("max_length",) in draft.no_effect:
            draft.unsupported.append(Problem(("max_length",), "rows always have a limit; set trainer.max_length"))
    draft.given = {**dialect.defaults, **draft.given}
    draft.given |= {key: one.strip().lower() for key in _NAMED if isinstance(one := draft.given.get(key), str)}
    dialect.begin(draft)
    _apply(dialect, draft)
    _regroup(draft)
    if draft.method in trl_rewards.METHODS:
        _lengthen(draft)
    config = _nested(draft)
    _validate(config, draft)

    document = Document(origins={(): location} | {path: f"{location}:{line}" for path, line in parsed.lines.items()})
    draft.notes += [replace(one, message=f"{one.message}; the last one counts") for _, one in parsed.repeats]
    idle = {*draft.no_effect} - {problem.path for problem in draft.unsupported}
    no_effect = [dotted(path) for key in written for path in sorted(idle, key=str) if path[0] == key]
    unsupported, notes = ([*map(document.locate, dict.fromkeys(found))] for found in (draft.unsupported, draft.notes))
    return Conversion(dialect.name, config, no_effect, unsupported, notes)


def _apply(dialect: Dialect, draft: Draft) -> None:
    """The first rule that covers a key takes it."""
    left = dict(draft.given)
    for rule in dialect.rules:
        for key in [key for key in left if rule.covers(key)]:
            with draft.reading(key):
                value = left.pop(key)
                if rule.when and not rule.when(draft):
                    raise NoEffect
                rule.action(draft, value)
    known = [key for rule in dialect.rules for key in rule.keys.split() if "*" not in key]
    for index, key in enumerate(left):
        hint = did_you_mean(key, known) if index < MAX_SUGGESTIONS else ""
        draft.unsupported.append(Problem((key,), f"no rule converts this key{hint}"))


def _regroup(draft: Draft) -> None:
    """Splits an update's rows into other micro-batches where a method needs that."""
    rows, steps = (draft.values.get(f"trainer.{key}", 1) for key in ("total_batch_size", "gradient_accumulation_steps"))
    whole = rows * steps
    with draft.reading(*draft.sources.get("trainer.total_batch_size", ())):
        if draft.method in trl_rewards.METHODS:  # The peers count completions, and we count prompts.
            group = draft.values.get("trainer.num_return_sequences", 1)
            if whole % group:
                raise Unsupported(f"an update's {whole} completions aren't whole groups of {group}; check --devices")
            whole, least, devices = whole // group, max(1, rows // group), draft.devices or 1
        elif draft.method == "kto" and rows == 1 and steps > 1:
            least, devices = 2, 1
            draft.note("KTO compares the rows of a micro-batch, so there are fewer and larger ones")
        else:
            return
        sizes = range(-(-least // devices) * devices, min(whole, least + 2**16), devices)
        rows = next((size for size in sizes if whole % size == 0), whole)
        draft.put("trainer.total_batch_size", rows)
        draft.put("trainer.gradient_accumulation_steps", whole // rows)
    if generation := draft.values.pop("trainer.steps_per_generation", None):
        with draft.reading(*draft.sources["trainer.steps_per_generation"]):
            if generation % steps:
                raise Unsupported(f"a generation must fill whole updates, which have {steps} micro-batches")
            draft.put("trainer.steps_per_generation", generation // steps * (whole // rows))


def _lengthen(draft: Draft) -> None:
    """The peers limit a sampled completion alone, and our rows hold its prompt too."""
    values = draft.values
    with draft.reading(*draft.sources.get("trainer.max_completion_length", ())):
        prompt = values.get("trainer.max_prompt_length") or values.get("trainer.max_length") or prompt_room(draft)
        draft.put("trainer.max_length", prompt + values.get("trainer.max_completion_length", 0))


def _nested(draft: Draft) -> dict[str, Any]:
    """In the order of the manual."""
    values, order = draft.values | {"trainer.trainer_type": draft.method}, list(catalog())
    config: dict[str, Any] = {}
    for path in sorted(values, key=lambda path: order.index(path) if path in order else len(order)):
        *sections, name = path.split(".")
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place.setdefault(name, values[path])
    return config


def _validate(config: dict[str, Any], draft: Draft) -> None:
    """Puts each objection down to the peer's key that caused it."""
    found = inspect_config(config).found
    if not draft.informs and not draft.unsupported:
        draft.note("no data is named; add mixture.informs")
    for problems, into in (
        (found.errors + found.unknown + found.obstacles, draft.unsupported),
        (found.cautions, draft.notes),
    ):
        for problem in problems:
            paths = (dotted(problem.path[:depth]) for depth in range(len(problem.path), 0, -1))
            key = next((draft.sources[path] for path in paths if path in draft.sources), ())
            into.append(Problem(key, str(problem)))
