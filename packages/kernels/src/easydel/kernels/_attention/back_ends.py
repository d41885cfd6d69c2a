"""The attention kernels by name, and which of them may run a call."""

import importlib
from types import ModuleType

from .._platform import offered
from . import flash
from .problem import Keys, Mask, Operands, Options, Queries, Result

FLASH = ("triton", "pallas", "blockwise")
"""These have the `forward` and `backward` of `flash.Kernel`, and so can go round a ring. The others have `attend`."""

PREFERENCE = {"triton": ["triton"], "pallas": ["splash", "pallas"], "jax": ["cudnn", "blockwise"]}
_LARGEST_DENSE_MASK = 8192**2


def load(name: str) -> ModuleType:
    """Back ends are imported on first use: Pallas is slow to import, and Triton is optional."""
    return importlib.import_module(".reference" if name == "vanilla" else f".{name}", __package__)


def attend(name: str, operands: Operands, mask: Mask, options: Options) -> Result:
    if name in FLASH:
        return flash.attend(load(name), operands, mask, options)
    return load(name).attend(operands, mask, options)


def obstacle(name: str, operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why a kernel can't take the call, if it can't."""
    return None if name in ("vanilla", "blockwise") else load(name).obstacle(operands, mask, options)


def is_short(q: Queries, k: Keys) -> bool:
    """Decoding, and rows of one block, have nothing to skip and little to store."""
    return q.shape[1] <= 8 or max(q.shape[1], k.shape[1]) <= 128


def candidates(
    operands: Operands, mask: Mask, options: Options, platform: str | None, name: str | None, in_ring: bool
) -> tuple[list[str], list[str]]:
    """The kernel that was asked for, or else the platform's that take the call in order of preference; and reserves."""
    if name is None and platform in (None, "jax") and not in_ring and is_short(operands.q, operands.k):
        return ["vanilla"], []
    names = [name] if name else offered(platform, options.backend, PREFERENCE)
    obstacles = {one: obstacle(one, operands, mask, options) for one in names if one in FLASH or not in_ring}
    if not (able := [one for one, reason in obstacles.items() if not reason]):
        one = next(iter(obstacles))
        raise ValueError(
            f"{one} attention {obstacles[one]}. Leave platform and attn_mechanism unset to choose another."
        )
    if name is not None:
        return able, []
    # A mask of length squared is a last resort: for want of a kernel of ours, and on short rows.
    masked = [one for one in able if one not in FLASH and load(one).needs_dense_mask(operands, mask)]
    others = [one for one in able if one not in masked]
    if operands.q.shape[1] * operands.k.shape[1] > _LARGEST_DENSE_MASK:
        return others, []
    if not {"triton", "pallas"} & set(able):
        return able, []
    return others, masked if platform is None else []
