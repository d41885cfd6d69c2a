"""How a model runs, as opposed to what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel import kernels
from easydel.infra.etils.axes import DEFAULT_RULES, Rules, axis_rules

from .parallel.mesh import build_mesh, partition
from .parallel.remat import Remat

Axes = Sequence[str | None]

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"} | dict.fromkeys(
    ("fp8", "float8"), "float8_e5m2"
)


@dataclass(frozen=True)
class Runtime:
    """Dtypes, kernels, recomputation and the mesh. Every block holds one; none of it changes a checkpoint's layout."""

    dtype: Any = jnp.float32
    param_dtype: Any = jnp.float32
    attn_dtype: Any = None  # None follows dtype
    kv_dtype: Any = None
    precision: jax.lax.PrecisionLike = None
    platform: str | None = None
    mechanism: str = "auto"
    remat: Remat = field(default_factory=Remat)
    scan_layers: bool = True
    mesh: Mesh | None = None
    rules: Rules = DEFAULT_RULES
    float8: bool = False  # of the projections' products; `dtype` is then bfloat16
    decoding: bool = False  # Nothing is differentiated, and rows are few.

    @classmethod
    def from_settings(
        cls,
        dtype: Any = None,
        param_dtype: Any = None,
        precision: Any = None,
        base_config: Mapping[str, Any] | None = None,
        sharding: Mapping[str, Any] | Mesh | None = None,
    ) -> Self:
        values = {key: getattr(v, "value", v) for key, v in (base_config or {}).items() if v is not None}
        platform, backend = values.get("platform"), values.get("backend")
        mechanism = values.get("attn_mechanism", "auto")
        kernels.check_platform(platform, backend, mechanism)
        mesh = sharding if isinstance(sharding, Mesh) else build_mesh(sharding, backend)
        device = kernels.current_device(mesh.devices.flat[0].platform if mesh else None)
        dtype = _float_dtype(dtype or "float32", "dtype")
        if float8 := dtype.itemsize == 1:
            dtype = jnp.dtype("bfloat16")
        attn_dtype, kv_dtype = (_float_dtype(values.get(key, dtype), key) for key in ("attn_dtype", "kvdtype"))
        overrides = sharding.get("partition_axis") if isinstance(sharding, Mapping) else None
        return cls(
            dtype=dtype,
            param_dtype=_float_dtype(param_dtype or "float32", "param_dtype"),
            attn_dtype=None if attn_dtype == dtype else attn_dtype,
            kv_dtype=None if kv_dtype == dtype else kv_dtype,
            precision=device.precision(dtype, None if precision is None else jax.lax.Precision(precision)),
            platform=platform,
            mechanism=mechanism,
            remat=Remat.parse(
                values.get("gradient_checkpointing"),
                values.get("gradient_checkpointing_targets"),
                values.get("offload_activations", False),
            ),
            scan_layers=values.get("scan_layers", True),
            mesh=mesh,
            rules=axis_rules(values.get("partition_axis") or overrides),
            float8=float8,
        )

    @property
    def on_cpu(self) -> bool:
        return kernels.current_device(self.mesh.devices.flat[0].platform if self.mesh else None).backend == "cpu"

    @property
    def kernel_options(self) -> dict[str, Any]:
        return {"platform": self.platform, "precision": self.precision, "rules": self.rules}

    def mesh_axes(self, *logical: str | None) -> tuple[str, ...]:
        return tuple(name for axis in logical if axis for name in dict(self.rules)[axis])

    def spec(self, shape: Sequence[int], axes: Axes) -> PartitionSpec:
        """Where an array with these logical axes lies. A dimension that a mesh axis doesn't divide stays whole."""
        if self.mesh is None:
            return PartitionSpec()
        return partition(self.mesh, shape, [self.mesh_axes(axis) for axis in axes])

    def weight_sharding(self, shape: Sequence[int], axes: Axes) -> NamedSharding | None:
        """Like `spec`, but the mesh axes of "embed" move to the other side of a matrix if they don't divide it."""
        if self.mesh is None:
            return None
        wanted = [self.mesh_axes(axis) for axis in axes]
        spec = partition(self.mesh, shape, wanted)
        if "embed" in axes[-2:] and spec[side := axes.index("embed")] is None and len(shape) > 1:
            wanted[-1 if side == len(shape) - 2 else -2] += self.mesh_axes("embed")
            spec = partition(self.mesh, shape, wanted)
        return NamedSharding(self.mesh, spec)

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Lays the leading dimensions of `x` out by logical axes, and replicates the rest."""
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, self.spec(x.shape[: len(axes)], axes)))


def _float_dtype(value: Any, key: str) -> Any:
    try:
        dtype = jnp.dtype(_SHORT_NAMES.get(value, value))
    except TypeError:
        dtype = None
    narrowest = 1 if key in ("dtype", "kvdtype") else 2
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating) or not narrowest <= dtype.itemsize <= 4:
        raise ValueError(
            f"{key} {value!r} is not supported: use float32, bfloat16{', fp8' * (narrowest == 1)} or float16"
        )
    return dtype
