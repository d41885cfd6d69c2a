"""The settings that name kernels, and why a requested one can't run."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping, Sequence

import jax

from easydel.infra.etils.notices import warn_once

from ._device import current_device

PLATFORMS = ("jax", "pallas", "triton")
BACKENDS = ("cpu", "gpu", "tpu", "tt")

# attn_mechanism -> (the platform that it belongs to, our implementation). None leaves that choice open.
MECHANISMS: dict[str, tuple[str | None, str | None]] = {
    "auto": (None, None),
    "flash_attn2": (None, None),
    "ring": (None, None),
    "sdpa": ("jax", None),
    "vanilla": ("jax", "vanilla"),
    "blockwise": ("jax", "blockwise"),
    "cudnn": ("jax", "cudnn"),
    "cuda_flash_attn2": ("jax", "cudnn"),
    "splash": ("pallas", "splash"),
    "blocksparse": ("pallas", "splash"),
}


def check_platform(platform: str | None = None, backend: str | None = None, mechanism: str | None = "auto") -> None:
    """Raise, with the reason, unless this machine can run the given platform, backend and attention mechanism."""
    backend = None if backend is None else _one_of("backend", backend, BACKENDS)
    device = current_device()
    if device.local is None and backend not in (None, device.backend):
        raise ValueError(f"backend is '{backend}', but the target is a {device.backend.upper()}. Leave backend unset.")
    if device.local is not None and backend is not None:
        try:
            jax.devices(backend)
        except RuntimeError as error:
            cure = {
                "cpu": "Add cpu to JAX_PLATFORMS",
                "gpu": "Install easydel-kernels[cuda] on a machine with a GPU",
                "tpu": "Install easydel-kernels[tpu] on a machine with a TPU",
                "tt": "Install Tenstorrent's JAX plug-in (tt-xla)",
            }[backend]
            raise ValueError(f"backend '{backend}' has no device here. {cure}, or leave backend unset.") from error
    resolve_mechanism(platform, mechanism, backend or device.backend)


def resolve_platform(platform: str | None, backend: str, interpret: bool = False) -> str | None:
    """The platform's name, once it is known to run on `backend`. None stays None: the operation chooses."""
    if platform is None:
        return None
    platform = _one_of("platform", platform, PLATFORMS)
    if platform == "pallas" and backend != "tpu" and not interpret:
        raise ValueError(f"platform 'pallas' needs a TPU, and the backend is '{backend}'. Use platform 'jax'.")
    if platform == "triton":
        if backend != "gpu":
            raise ValueError(f"platform 'triton' needs a GPU, and the backend is '{backend}'. Use platform 'jax'.")
        if not has_triton():
            raise ImportError(
                "platform 'triton' needs jax-triton, and a JAX that suits it. Install easydel-kernels[triton]."
            )
    return platform


def resolve_mechanism(
    platform: str | None, mechanism: str | None, backend: str, interpret: bool = False
) -> tuple[str | None, str | None]:
    """The platform and the attention implementation that the two settings fix between them."""
    mechanism = _one_of("attn_mechanism", mechanism or "auto", tuple(MECHANISMS))
    home, implementation = MECHANISMS[mechanism]
    if home and platform is not None and (platform := _one_of("platform", platform, PLATFORMS)) != home:
        raise ValueError(
            f"attn_mechanism '{mechanism}' belongs to platform '{home}', not '{platform}'. Leave one of them unset."
        )
    needed = {"cudnn": "gpu", "splash": "tpu"}.get(implementation or "", backend)
    if needed != backend and not (interpret and needed == "tpu"):
        raise ValueError(
            f"attn_mechanism '{mechanism}' needs a {needed.upper()}, and the backend is '{backend}'. Use 'auto'."
        )
    return resolve_platform(home or platform, backend, interpret), implementation


def has_triton() -> bool:
    """Whether it is installed and works with this JAX."""
    if importlib.util.find_spec("jax_triton") is None:
        return False
    try:
        importlib.import_module("jax_triton")
    except Exception as error:  # It imports private parts of JAX and of Triton.
        warn_once(f"The Triton kernels are left out, since jax-triton can't be imported: {error!r}")
        return False
    return jax.__version_info__ < (0, 12) or _release(importlib.metadata.version("jax-triton")) > (0, 4, 1)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def offered(platform: str | None, backend: str, own: Mapping[str, Sequence[str]]) -> list[str]:
    """The kernels to choose among, in order of preference. `own` has an operation's by platform, in that order."""
    if platform is not None:
        return list(own[platform])
    usable = {"jax": True, "pallas": backend == "tpu", "triton": backend == "gpu" and has_triton()}
    return [name for home, names in own.items() if usable[home] for name in names]


def _one_of(setting: str, value: str, choices: tuple[str, ...]) -> str:
    name = getattr(value, "value", value)
    if name not in choices:
        raise ValueError(f"{setting} {name!r} has no kernel here. Choose from {', '.join(choices)}.")
    return name
