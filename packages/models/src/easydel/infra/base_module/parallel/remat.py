"""Gradient checkpointing: which of a layer's values are kept for the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

from jax import checkpoint_policies as policies
from jax.ad_checkpoint import Offloadable, Recompute

from easydel.infra.etils import AVAILABLE_GRADIENT_CHECKPOINT_TARGETS, EasyDeLGradientCheckPointers

Policy = Callable[..., Any]
LAYER_INPUT = "layer_input"  # Every policy keeps it, so it is no target. It has a name only to be offloaded.
_TARGETS: tuple[str, ...] = get_args(AVAILABLE_GRADIENT_CHECKPOINT_TARGETS)
_MLP = ("mlp_gate", "mlp_up")  # the widest values of a layer
_ATTENTION = ("attn_query", "attn_key", "attn_value", "attn_context", "attn_output")


def _anything_except(*names: str) -> Policy:
    # JAX's policy drops a named value but keeps the equal one just before it, which frees nothing.
    # Here the steps of a projection (product, reshape, bias) are kept only through their result's name.
    by_name = policies.save_anything_except_these_names(*names)

    def policy(primitive: Any, *args: Any, **params: Any) -> bool:
        is_product = policies.dots_with_no_batch_dims_saveable(primitive, *args, **params)
        return by_name(primitive, *args, **params) and not is_product and primitive.name not in ("reshape", "add")

    return policy


def _dots_and(*names: str) -> Policy:
    by_name = policies.save_only_these_names(*names)
    return policies.save_from_both_policies(policies.dots_with_no_batch_dims_saveable, by_name)


def _every_product(primitive: Any, *args: Any, **params: Any) -> bool:
    # Plain differentiation also keeps norms, activations, and cast or dequantized weights: twice the memory,
    # which takes longer to write and read than those take to compute again.
    is_cudnn = primitive.name.startswith("dot_product_attention")  # whose results can't be named
    return is_cudnn or _dots_and(*_TARGETS)(primitive, *args, **params)


def _on_host(kept: Policy) -> Policy:
    def policy(primitive: Any, *args: Any, **params: Any) -> Any:
        is_input = primitive.name == "name" and params["name"] == LAYER_INPUT
        return Offloadable("device", "pinned_host") if is_input or kept(primitive, *args, **params) else Recompute

    return policy


# value -> (the policy for some names, the names if none are given)
_BY_NAME: dict[str, tuple[Callable[..., Policy], tuple[str, ...]]] = {
    "save_only_these_names": (policies.save_only_these_names, _ATTENTION),
    "save_any_names_but_these": (policies.save_any_names_but_these, _MLP),
    "save_anything_except_these_names": (_anything_except, _MLP),
    "save_from_both_policies": (_dots_and, _ATTENTION),
}


@dataclass(frozen=True)
class Remat:
    """A `gradient_checkpointing` value with its targets. The default repeats only elementwise work."""

    name: str = ""
    targets: tuple[str, ...] = ()
    offload: bool = False  # What is kept waits in host memory.

    @classmethod
    def parse(cls, value: str | None, targets: Sequence[str] | None, offload: bool = False) -> Self:
        name = EasyDeLGradientCheckPointers(value or "").value
        if unknown := sorted(set(targets or ()) - set(_TARGETS)):
            raise ValueError(f"gradient_checkpointing_targets {unknown} are not among {', '.join(_TARGETS)}")
        if name in _BY_NAME:
            return cls(name, tuple(targets or _BY_NAME[name][1]), offload)
        return cls(name, (), offload)

    @property
    def policy(self) -> Policy:
        if self.name in _BY_NAME:
            kept = _BY_NAME[self.name][0](*self.targets)
        else:
            kept = getattr(policies, self.name) if self.name else _every_product
        return _on_host(kept) if self.offload else kept

    @property
    def recomputes_mlp(self) -> bool:
        """Whether nothing from inside the feed-forward block is kept."""
        named = any(target.startswith(("mlp", "moe")) for target in self.targets)
        return self.name == "nothing_saveable" or (self.name == "save_only_these_names" and not named)
