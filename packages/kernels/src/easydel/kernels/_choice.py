"""Which kernel runs a call. On an accelerator, a kernel earns its place: it must be right there, and the fastest."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from . import _cache, _trial
from ._device import Device, current_device
from ._trial import Trial

logger = logging.getLogger("easydel.kernels")

_MARGIN = 0.95  # Times vary a little, and two kernels that tie should not take turns from machine to machine.

_choices: dict[str, str] = {}  # "device: operation: description: candidates" -> the kernel, in this process
_pinned: dict[str, str] = {}  # The same, as the run that is being resumed recorded it
_records: list[Path] = []


def choose(trial: Trial, candidates: Sequence[str]) -> str:
    """The kernel for a call. `candidates` are in order of preference, which decides where nothing can be tried.

    A lone candidate is checked too, and nothing takes its place.
    """
    device, name = current_device(), candidates[0]
    if device.backend != "cpu" and device.local is not None and list(candidates) != [trial.reference]:
        call = f"{device.kind}: {trial.operation}: {trial.describe()}: {' or '.join(candidates)}"
        # Only a mesh that spans processes shows that all of them are tracing this call.
        together = jax.process_count() > 1 and jax.sharding.get_abstract_mesh().size == jax.device_count()
        name = _trial.apart(device, lambda: _agreed(device, trial, candidates, call, together))
        if len(candidates) > 1 and _choices.get(call) != name:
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


def _agreed(device: Device, trial: Trial, candidates: Sequence[str], call: str, together: bool) -> str:
    name = _decide(device, trial, candidates, call)
    if together and len(candidates) > 1:
        from jax.experimental.multihost_utils import broadcast_one_to_all

        name = candidates[int(broadcast_one_to_all(np.int32(candidates.index(name))))]
    return name


def _decide(device: Device, trial: Trial, candidates: Sequence[str], call: str) -> str:
    earlier = _choices.get(call) or _pinned.get(call)
    if earlier in candidates and (call in _choices or not _fault(device, trial, earlier)):
        return earlier
    if any(pin.startswith(f"{device.kind}: {trial.operation}: {trial.describe()}: ") for pin in _pinned):
        logger.warning("%s: the kernels on offer have changed, so this run may not round as it did.", trial.operation)
    faults = {name: fault for name in candidates if (fault := _fault(device, trial, name))}
    right = [name for name in candidates if name not in faults]
    question = f"{trial.operation}: {trial.describe()}: the fastest of {right}"
    winner = right[0] if len(right) == 1 else _cache.recall(device, question)
    if right and winner not in right:
        logger.info("%s: timing %s, once for this device and these shapes.", trial.operation, " and ".join(right))
        winner, best = None, np.inf
        for name in right:
            if isinstance(seconds := _trial.seconds(trial, name), str):
                faults[name] = seconds
            elif seconds < _MARGIN * best:
                winner, best = name, seconds
        if winner and not faults.keys() & right:  # Memory that ran out today may not tomorrow.
            _cache.remember(device, question, winner)
    reasons = [
        f"The {name} kernel for {trial.operation} can't be used on {device.kind}: {why}."
        for name, why in faults.items()
    ]
    if not right or winner is None:
        cure = "Leave platform and attn_mechanism unset to choose another, or run `easydel doctor --kernels`."
        raise ValueError(" ".join([*reasons, cure]))
    for reason in reasons:
        logger.warning("%s The %s kernel takes its place.", reason, winner)
    return winner


def _fault(device: Device, trial: Trial, name: str) -> str | None:
    """Only a pass is remembered."""
    question = f"{trial.operation}: {trial.small().describe()}: is {name} right"
    if name == trial.reference or _cache.recall(device, question) == "yes":
        return None
    if not (fault := _trial.check(trial, name)):
        _cache.remember(device, question, "yes")
    return fault
