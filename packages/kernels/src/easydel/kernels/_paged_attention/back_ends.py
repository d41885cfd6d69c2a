"""The kernels of paged attention by name, and which of them may run a call."""

import functools
import importlib
from types import ModuleType

import jax

from .._platform import offered
from .problem import Operands, Options, Result

PREFERENCE = {"triton": ["triton"], "pallas": ["pallas"], "jax": ["blockwise"]}


def load(name: str) -> ModuleType:
    """Back ends are imported on first use: Pallas is slow to import, and Triton is optional."""
    return importlib.import_module(f".{name}", __package__)


@functools.partial(jax.jit, static_argnums=(0, 2))  # So a model's layers are traced once between them.
def attend(name: str, operands: Operands, options: Options) -> Result:
    return load(name).attend(operands, options)


def candidates(operands: Operands, options: Options, platform: str | None) -> list[str]:
    """The platform's kernels that take the call, in order of preference."""
    names = offered(platform, options.device.backend, PREFERENCE)
    obstacles = {name: load(name).obstacle(operands, options) for name in names if name != "blockwise"}
    if not (able := [name for name in names if not obstacles.get(name)]):
        raise ValueError(f"{names[0]} paged attention {obstacles[names[0]]}. Leave platform unset to choose another.")
    return able
