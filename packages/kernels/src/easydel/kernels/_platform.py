"""Which back end runs a kernel, and why a requested one can't."""

import functools
import importlib.util
import logging

import jax

logger = logging.getLogger("easydel.kernels")

PLATFORMS = ("jax", "pallas", "triton")
BACKENDS = ("cpu", "gpu", "tpu", "tt")

# attn_mechanism -> (the platform that it belongs to, our implementation). None leaves that choice open.
MECHANISMS: dict[str, tuple[str | None, str | None]] = {
    "auto": (None, None),
    "flash_attn2": (None, None),
    "sdpa": ("jax", None),
    "vanilla": ("jax", "vanilla"),
    "blockwise": ("jax", "blockwise"),
    "cudnn": ("jax", "cudnn"),
    "cuda_flash_attn2": ("jax", "cudnn"),
    "splash": ("pallas", "splash"),
    "blocksparse": ("pallas", "splash"),
}


def current_backend() -> str:
    """The kind of device that the code being traced is meant for: the ambient mesh's, else the default one's."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        kind = device.device_kind.lower()
        if kind.startswith(("cpu", "tpu")):
            return kind[:3]
        if kind.startswith("nvidia"):
            return "gpu"
    default = jax.default_device.value or jax.default_backend()
    return default if isinstance(default, str) else default.platform


def check_platform(platform: str | None = None, backend: str | None = None, mechanism: str | None = "auto") -> None:
    """Raise, with the reason, unless this machine can run the given platform, backend and attention mechanism."""
    if backend is not None:
        backend = _one_of("backend", backend, BACKENDS)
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
    resolve_mechanism(platform, mechanism, backend or current_backend())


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
        if importlib.util.find_spec("jax_triton") is None:
            raise ImportError("platform 'triton' needs jax-triton. Install easydel-kernels[triton].")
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


@functools.cache
def announce(operation: str, implementation: str, backend: str) -> None:
    """Log a choice the first time that it is made."""
    logger.info("%s: %s kernel on %s", operation, implementation, backend)


def _one_of(setting: str, value: str, choices: tuple[str, ...]) -> str:
    name = getattr(value, "value", value)
    if name not in choices:
        raise ValueError(f"{setting} {name!r} has no kernel here. Choose from {', '.join(choices)}.")
    return name
