"""`easydel plan`: its arguments, the devices to compile for, and the report."""

import dataclasses
import functools
import json
import logging
import math
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from easydel.infra.elarge_model.cli import add_config_arguments, settings_from_arguments
from easydel.infra.etils.terminal import Parser, say
from easydel.trainers.plan.sizes import parse_size, size_text
from easydel.trainers.plan.target import MOST_DEVICES, Target, find_target

if TYPE_CHECKING:
    from easydel.trainers.plan.advice import Change
    from easydel.trainers.plan.estimate import Estimate

logger = logging.getLogger(__name__)

_USE_A_TARGET = "For an accelerator's own, add --target, as in --target h100:8 or --target v6e:4x4."


def main(argv: list[str]) -> int:
    """Compiles a run's step from config.json alone, and prints its size. The status is 1 if it doesn't fit."""
    parser = Parser("easydel plan", description=main.__doc__)
    add_config_arguments(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--target", metavar="CHIP:COUNT", help="use that device's compiler: h100:8, v6e:4x4, FILE:2")
    where.add_argument("--devices", type=int, metavar="N", help="default: the mesh's size, or this machine's devices")
    parser.add_argument("--dump", type=Path, metavar="FILE", help="write the compiled program's text")
    parser.add_argument("--memory", metavar="SIZE", help="of one device, such as 80GB or 24GiB: says what to change")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_intermixed_args(argv)
    memory = None if args.memory is None else parse_size(args.memory)
    if args.devices is not None and args.devices < 1:
        raise ValueError(f"--devices must be at least 1, not {args.devices}.")
    settings = settings_from_arguments(args)
    if args.dump:
        _check_dump(args.dump)
    within, across = settings.sharding.axis_dims, settings.sharding.dcn_axis_dims or ()
    target = None if args.target is None else _choose_target(args.target, abs(math.prod(across)))
    count = len(target.devices) if target else args.devices
    if -1 in across:
        settings = settings.with_value("sharding.dcn_axis_dims", _count_slices(within, across, count))
    if target is None and (count or -1 not in within):  # Otherwise this machine's devices serve.
        _choose_devices(count or math.prod((*within, *across)))

    from easydel.inference.host.process import tune_process
    from easydel.trainers.plan.advice import advise
    from easydel.trainers.plan.estimate import estimate, is_stand_in

    tune_process()
    logging.getLogger("easydel.kernels").setLevel(logging.WARNING)  # The report names them.
    if target is None and is_stand_in(settings):
        logger.warning("This plan is a stand-in, from the CPU's compiler and kernels. %s", _USE_A_TARGET)
    elif args.devices and settings.loader.dtype == "bfloat16":
        logger.warning("This plan is for CPUs, which keep bfloat16 activations twice. %s", _USE_A_TARGET)
    planned = estimate(settings, target, args.dump and functools.partial(args.dump.write_text, encoding="utf-8"))
    fits = False if planned.refused else None if memory is None else planned.bytes_per_device <= memory
    changes = () if memory is None else advise(settings, planned, memory, target)
    if args.json:
        verdict = {"fits": fits, "changes": [change._asdict() for change in changes]}
        say(json.dumps(dataclasses.asdict(planned) | {"bytes_per_device": planned.bytes_per_device} | verdict))
    else:
        _print_estimate(planned)
        if planned.refused:
            hint = "" if memory else " --memory says what to change."
            say(f"\nThe TPU compiler refuses this step, which doesn't fit.{hint}")
        if memory is not None and (planned.bytes_per_device > memory or not planned.refused):
            _print_verdict(planned, memory, changes)
    return int(fits is False)


def _check_dump(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--dump: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"--dump takes a file, and {path} is a folder.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(9) not in (b"", b"HloModule", b"module @j"):
                raise FileExistsError(f"--dump would replace {path}, which is not an earlier dump. Name another file.")


def _choose_target(name: str, slices: int) -> Target:
    import jax

    jax.config.update("jax_platforms", "cpu")  # Nothing runs, so a card of this machine's own is left alone.
    return find_target(name, slices)


def _choose_devices(count: int) -> None:
    """Makes `count` virtual CPU devices."""
    import jax

    if count > MOST_DEVICES:
        raise ValueError(f"`easydel plan` compiles for at most {MOST_DEVICES:,} devices, not {count:,}.")
    try:
        jax.config.update("jax_num_cpu_devices", count)
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:
        if jax.device_count() != count:
            raise ValueError(f"JAX has started without {count} devices: run `easydel plan` in a new process.") from None


def _count_slices(within: Sequence[int], across: Sequence[int], devices: int | None) -> tuple[int, ...]:
    """`across` with the number of slices in place of its -1."""
    if devices is None or -1 in within:
        raise ValueError("sharding.dcn_axis_dims has a -1, but only the cluster knows its slices: give their number.")
    slices = max(1, devices // -math.prod((*within, *across)))
    return tuple(slices if size == -1 else size for size in across)


def _print_estimate(planned: "Estimate") -> None:
    axes = ", ".join(f"{axis}={size}" for axis, size in planned.mesh.items() if size > 1)
    trained = "all" if planned.trained_parameters == planned.parameters else f"{planned.trained_parameters:,}"
    lines = {
        "Target": planned.target,
        "Devices": f"{math.prod(planned.mesh.values())} ({axes})" if axes else "1",
        "Parameters": f"{planned.parameters:,} ({trained} trained)",
        "Tokens per step": f"{planned.tokens_per_step:,}",
        "FLOPs per step": f"{planned.flops_per_step:.3e}",
        "Compiled FLOPs per device": planned.compiled_flops and f"{planned.compiled_flops:.3e}",
        "Kernels": "; ".join(f"{operation}: {', '.join(names)}" for operation, names in planned.kernels.items()),
        "Memory per device": f"{size_text(planned.bytes_per_device):>9}",
        **{f"  {kind}": f"{size_text(size):>9}" for kind, size in planned.bytes_by_kind.items() if size},
        "Host memory per device": planned.host_bytes and f"{size_text(planned.host_bytes):>9}",
    }
    say("\n".join(f"{label:<27}{value}" for label, value in lines.items() if value))


def _print_verdict(planned: "Estimate", memory: int, changes: Iterable["Change"]) -> None:
    needed = planned.bytes_per_device
    if needed <= memory:
        say(f"\nIt fits in {size_text(memory)}, with {size_text(memory - needed)} to spare.")
        return
    say(f"\nIt does not fit in {size_text(memory)}. Changes, each on top of those before it:")
    overrides: dict[str, str] = {}
    for reason, added, needed in changes:
        overrides |= {override.partition("=")[0]: override for override in added}
        say(f"  {size_text(needed):>9}  {reason}")
    if needed > memory:
        say("No change is enough: use more devices, or lower trainer.max_length or trainer.total_batch_size.")
    else:
        say("\n  ".join(["It fits with these overrides:", *map(shlex.quote, overrides.values())]))
