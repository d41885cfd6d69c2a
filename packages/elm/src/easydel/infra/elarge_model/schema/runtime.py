"""What a model would refuse as it is built, on any device.

Only `validate` tries these rules. Elsewhere the model judges for itself, since a plug-in's may take more.
"""

from collections.abc import Collection
from importlib.metadata import entry_points

from easydel.infra.etils.axes import LOGICAL_AXES, axis_rules

from ..problems import Findings, did_you_mean, nearest, split
from ..values import lookup
from .settings import Settings

_TAKES_FLOAT8 = ("loader.dtype", "base_config.values.kvdtype")
# The platform that an attention mechanism belongs to, and the backend that a mechanism or a platform needs.
_PLATFORMS = {
    **dict.fromkeys(("sdpa", "vanilla", "blockwise", "cudnn", "cuda_flash_attn2"), "jax"),
    **dict.fromkeys(("splash", "blocksparse"), "pallas"),
}
_BACKENDS = {
    **dict.fromkeys(("triton", "cudnn", "cuda_flash_attn2"), "gpu"),
    **dict.fromkeys(("pallas", "splash", "blocksparse"), "tpu"),
}


def check_runtime(settings: Settings, model_types: Collection[str], found: Findings) -> None:
    """`model_types` are those that are registered."""
    _dtypes(settings, found)
    _kernels(settings, found)
    for path in ("sharding.partition_axis", "base_config.values.partition_axis"):
        for name, axes in (lookup(settings, path) or {}).items():
            if isinstance(axes, list) and len(set(axes)) < len(axes):
                found.error((*split(path), name), "names a mesh axis twice")
            if not _is_logical(name) and (_is_slip(name) or _are_ours(model_types)):
                hint = did_you_mean(name.removesuffix("_axis"), LOGICAL_AXES)
                found.error((*split(path), name), f"is not a logical axis, one of {', '.join(LOGICAL_AXES)}{hint}")


def _dtypes(settings: Settings, found: Findings) -> None:
    for path in (*_TAKES_FLOAT8, "loader.param_dtype", "base_config.values.attn_dtype"):
        dtype, narrow = lookup(settings, path) or "", path in _TAKES_FLOAT8
        if dtype == "float64" or (dtype.startswith("float8") and not narrow):
            found.error(path, f"{dtype} is not supported: use float32, bfloat16{', fp8' * narrow} or float16")


def _kernels(settings: Settings, found: Findings) -> None:
    values, mechanism = settings.base_config.values, "base_config.values.attn_mechanism"
    platform, backend = values.platform or settings.platform.platform, values.backend or settings.platform.backend
    if platform and (home := _PLATFORMS.get(values.attn_mechanism, platform)) != platform:
        found.error(mechanism, f"belongs to platform {home}, not {platform}; leave one of them unset")
        return
    place = "base_config.values.platform" if values.platform else "platform.platform"
    for path, choice in ((mechanism, values.attn_mechanism), (place, platform or "")):
        if backend and (needed := _BACKENDS.get(choice, backend)) != backend:
            found.error(path, f"{choice} needs a {needed.upper()}, and the backend is {backend}")


def _is_logical(name: str) -> bool:
    try:
        return bool(axis_rules({name: None}))
    except ValueError:
        return False


def _is_slip(name: str) -> bool:
    return nearest(name.removesuffix("_axis"), LOGICAL_AXES, 0.7) is not None


def _are_ours(model_types: Collection[str]) -> bool:
    points = entry_points(group="easydel.models")
    return set(model_types) <= {point.name for point in points if point.module.startswith("easydel.modules.")}
