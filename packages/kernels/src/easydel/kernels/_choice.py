"""Which kernel runs a call. On an accelerator, a kernel earns its place: it must be right there, and the fastest."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from . import _cache, _trial
from ._device import Device, current_device
from ._trial import Trial

logger = logging.getLogger("easydel.kernels")

_MARGIN = 0.95  # Times vary a little, and two kernels that tie should not take turns from machine to machine.
_DETERMINISTIC = re.compile(r"--xla_gpu_deterministic_ops(=true|=1)?(\s|$)")  # Then no clock decides anything.

_choices: dict[str, str] = {}  # "device: operation: description: candidates" -> the kernel, in this process
_pinned: dict[str, str] = {}  # The same, as the run that is being resumed recorded it
_records: list[Path] = []


def choose(trial: Trial, candidates: Sequence[str], reserves: Sequence[str] = ()) -> str:
    """The kernel for a call. `candidates` are in order of preference, which decides where nothing can be tried.

    A lone candidate is checked too, and nothing takes its place. `reserves` join in if the first one is faulty.
    """
    device, name = current_device(), candidates[0]
    if device.backend != "cpu" and device.local is not None and list(candidates) != [trial.reference]:
        names = [*candidates, *reserves]
        call = f"{device.kind}: {trial.operation}: {trial.describe()}: {' or '.join(names)}"
        # Only a mesh that spans processes shows that all of them are tracing this call.
        together = jax.process_count() > 1 and jax.sharding.get_abstract_mesh().size == jax.device_count()
        name = _trial.apart(
            device, lambda: _agreed(_decide(device, trial, candidates, reserves, call), names, together)
        )
        if len(names) > 1 and _choices.get(call) != name:
            _choices[call] = name
            _write_records()
    announce(trial.operation, name, device.backend)
    return name


def scope(operation: str, name: str) -> contextlib.AbstractContextManager[None]:
    """Names a kernel's work in a profile and in the program's text."""
    return jax.named_scope(f"kernel.{operation}.{name}")


@functools.cache
def announce(operation: str, implementation: str, backend: str) -> None:
    """Log a choice the first time that it is made."""
    logger.info("%s: %s kernel on %s", operation, implementation, backend)


@contextlib.contextmanager
def recording_choices(path: str | os.PathLike[str]) -> Iterator[None]:
    """Inside, calls take the kernels that the JSON file at `path` names, and new choices are added to it.

    A run that resumes inside this therefore rounds as it did before, even if another kernel is now faster.
    """
    path = Path(path)
    try:
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        if not isinstance(saved, dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise ValueError(f"{path} is not a record of kernels ({error}). Delete it to have them chosen anew.") from None
    if any(_choices.get(call, name) != name for call, name in saved.items()):
        jax.clear_caches()  # What is already traced has other kernels in it.
        _choices.clear()
    _pinned.update(saved)
    _records.append(path)
    try:
        _write_records()
        yield
    finally:
        _records.remove(path)
        _pinned.clear()


def _write_records() -> None:
    for path in _records if _choices and jax.process_index() == 0 else ():
        _cache.replace_file(path, json.dumps(_pinned | _choices, indent=2) + "\n")


def _agreed(name: str, names: Sequence[str], together: bool) -> str:
    if together and len(names) > 1:
        from jax.experimental.multihost_utils import broadcast_one_to_all

        return names[int(broadcast_one_to_all(np.int32(names.index(name))))]
    return name


def _decide(device: Device, trial: Trial, candidates: Sequence[str], reserves: Sequence[str], call: str) -> str:
    earlier = _choices.get(call) or _pinned.get(call)
    if earlier in (*candidates, *reserves) and (call in _choices or not _fault(device, trial, earlier)):
        return earlier
    if any(pin.startswith(f"{device.kind}: {trial.operation}: {trial.describe()}: ") for pin in _pinned):
        logger.warning("%s: the kernels on offer have changed, so this run may not round as it did.", trial.operation)
    found = {name: _fault(device, trial, name) for name in candidates}
    if found[candidates[0]]:
        found = {name: _fault(device, trial, name) for name in reserves} | found
    faults = {name: fault for name, fault in found.items() if fault}
    winner, failures = _fastest(device, trial, [name for name in found if name not in faults])
    reasons = [
        f"The {name} kernel for {trial.operation} can't be used on {device.kind}: {why}."
        for name, why in (faults | failures).items()
    ]
    if winner is None:
        cure = "Leave platform and attn_mechanism unset to choose another, or run `easydel doctor --kernels`."
        raise ValueError(" ".join([*reasons, cure]))
    for reason in reasons:
        logger.warning("%s The %s kernel takes its place.", reason, winner)
    return winner


def _fastest(device: Device, trial: Trial, names: list[str]) -> tuple[str | None, dict[str, str]]:
    """The winner, and why any kernel fails at the call's own sizes."""
    if len(names) < 2 or _DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")):
        return next(iter(names), None), {}
    question = f"{trial.operation}: {trial.describe()}: the fastest of {names}"
    if (winner := _cache.recall(device, question)) in names:
        return winner, {}
    logger.info("%s: timing %s, once for this device and these shapes.", trial.operation, " and ".join(names))
    winner, best, failures, cramped = None, np.inf, {}, False
    for name in names:
        if not isinstance(seconds := _trial.seconds(trial, name), str):
            winner, best = (name, seconds) if seconds < _MARGIN * best else (winner, best)
        elif _trial.lacked_room(seconds):
            cramped = True
        else:
            failures[name] = seconds
    if cramped:
        logger.info("%s: there is no room to time them, so the order of preference decides.", trial.operation)
        return next(name for name in names if name not in failures), failures
    if winner and not failures:
        _cache.remember(device, question, winner)
    return winner, failures


def _fault(device: Device, trial: Trial, name: str) -> str | None:
    """Only a pass is remembered."""
    question = f"{trial.operation}: {trial.small().describe()}: is {name} right"
    if name == trial.reference or _cache.recall(device, question) == "yes":
        return None
    if not (fault := _trial.check(trial, name)):
        _cache.remember(device, question, "yes")
    return fault
