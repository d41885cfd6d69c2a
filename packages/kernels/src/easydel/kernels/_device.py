"""The device that the code being traced is meant for. Kernels ask here, and never the local card."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.lax import Precision, PrecisionLike
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Device:
    """A kind of device, which this machine need not have."""

    backend: str
    kind: str = ""
    capability: int = 0
    """NVIDIA's compute capability, as 90 for Hopper. It is 0 for any other device."""
    local: Any = None
    """A `jax.Device` of this kind on which kernels can be tried, or None if they can only be compiled."""

    @classmethod
    def of(cls, device: Any, *, local: bool = True) -> Self:
        digits = str(getattr(device, "compute_capability", "")).replace(".", "")
        return cls(
            device.platform, device.device_kind, int(digits) if digits.isdigit() else 0, device if local else None
        )

    def precision(self, dtype: DTypeLike, asked: PrecisionLike = None) -> PrecisionLike:
        """The precision of products of `dtype`. A GPU would round float32 to TF32 if none were given."""
        if asked is not None or self.backend != "gpu" or jnp.dtype(dtype) != jnp.float32:
            return asked
        return jax.config.values["jax_default_matmul_precision"] or Precision.HIGHEST


_target: ContextVar[Device | None] = ContextVar("target", default=None)


@contextlib.contextmanager
def compiling_for(device: Device) -> Iterator[None]:
    """Kernels that are traced inside are those for `device`, whatever this machine has."""
    token = _target.set(device)
    try:
        yield
    finally:
        _target.reset(token)


def _backend_of(kind: str) -> str:
    """A mesh's abstract device has no `platform` on JAX 0.10.0, but its kind tells."""
    return "cpu" if kind == "cpu" else "tpu" if kind.startswith("TPU") else "gpu"


def current_device(backend: str | None = None) -> Device:
    """The target of `compiling_for`; else this machine's device of `backend`, of the ambient mesh, or JAX's default."""
    if target := _target.get():
        return target
    of_mesh = None if backend else jax.sharding.get_abstract_mesh().abstract_device
    named = _backend_of(of_mesh.device_kind) if of_mesh else backend
    default = named or jax.default_device.value or jax.default_backend()
    if not isinstance(default, str):
        return Device.of(default)
    with contextlib.suppress(RuntimeError):  # There is no such device here.
        found = Device.of(jax.local_devices(backend=default)[0])
        if of_mesh is None or of_mesh.device_kind == found.kind:
            return found
    return Device(default, of_mesh.device_kind if of_mesh else "")
