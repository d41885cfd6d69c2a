"""Mixtures of experts. Tokens are sorted by expert for a grouped product, so none is dropped and none is padded."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, Key

from easydel.infra.base_module import flops
from easydel.infra.base_module.dropout import Dropout
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.parallel.mesh import partition
from easydel.infra.base_module.params import buffer, param
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden, Real

from .mlp import MLP, MLPSpec

Load = Float[Array, "2 experts"]  # over real tokens, mean choices and mean probabilities
Chosen = Int[Array, "batch length active"]
Shares = Float[Array, "batch length active"]
Tokens = Float[Array, "tokens embed"]
Rows = Float[Array, "rows embed"]  # a row for each choice of each token
Order = Int[Array, "rows"]
Places = Int[Array, "tokens active"]


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    active: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen experts' weights sum to 1
    scale: float = 1.0
    bias: bool = False
    selection_bias: bool = False  # an untrained offset that affects only who is chosen
    groups: int = 1
    active_groups: int = 1
    group_leaders: int = 2  # a group is ranked by the sum of this many of its best scores


@dataclass(frozen=True)
class ExpertsSpec:
    router: RouterSpec
    expert: MLPSpec
    shared: int = 0  # experts that see every token
    jitter: float = 0.0
    shared_mlp: MLPSpec | None = None  # in place of `shared`, one of another size or kind
    shared_gate: bool = False  # each token scales the shared expert's output by a sigmoid of its own
    latent: int | None = None  # the routed experts work at this width, between two projections
    weigh_inputs: bool = False  # an expert's weight multiplies what it reads, not what it gives

    def build(self, width: int, runtime: Runtime) -> "MixtureOfExperts":
        return MixtureOfExperts(self, width, runtime)


class Router(nnx.Module):
    """Scores in float32, since a rounding error here sends a token to another expert."""

    def __init__(self, spec: RouterSpec, width: int, runtime: Runtime) -> None:
        eligible = spec.experts // spec.groups * spec.active_groups
        if spec.active not in range(1, eligible + 1) or spec.experts % spec.groups:
            raise ValueError(
                f"config.json: can't choose {spec.active} of {spec.experts} experts in {spec.groups} groups"
            )
        self.spec = spec
        self.weight = param((spec.experts, width), runtime, kind="matrix", axes=(None, "embed"))
        self.bias: Any = param((spec.experts,), runtime, kind="bias", init="zeros") if spec.bias else None
        self.e_score_correction_bias: Any = buffer((spec.experts,)) if spec.selection_bias else None

    def __call__(self, x: Hidden) -> tuple[Chosen, Shares, Float[Array, "batch length experts"]]:
        """Each token's chosen experts, their weights, and its probabilities over all experts."""
        spec = self.spec
        logits = jnp.einsum("btw,ew->bte", x.astype(jnp.float32), self.weight[...], precision="highest")
        logits = checkpoint_name(logits + self.bias[...] if spec.bias else logits, "moe_router_logits")
        scores = jax.nn.softmax(logits) if spec.scoring == "softmax" else jax.nn.sigmoid(logits)
        merit = jax.lax.stop_gradient(scores + self.e_score_correction_bias[...] if spec.selection_bias else scores)
        if spec.groups > 1:
            grouped = merit.reshape(*merit.shape[:-1], spec.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, spec.group_leaders)[0].sum(-1), spec.active_groups)
            allowed = jax.nn.one_hot(best, spec.groups, dtype=bool).any(-2)
            merit = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merit.shape)
        _, chosen = jax.lax.top_k(merit, spec.active)
        weights = jnp.take_along_axis(scores, chosen, -1)
        if spec.normalize:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return chosen, weights * spec.scale, scores / scores.sum(-1, keepdims=True)


class Jitter(Dropout):
    """Multiplies by noise within `rate` of 1 during training."""

    def _randomize(self, x: Float[Array, "*shape"], key: Key[Array, ""]) -> Float[Array, "*shape"]:
        return x * jax.random.uniform(key, x.shape, x.dtype, 1 - self.rate, 1 + self.rate)


class MixtureOfExperts(flops.Counted):
    reads_distinct = True

    def __init__(self, spec: ExpertsSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.jitter = Jitter(spec.jitter)
        self.gate = Router(spec.router, width, runtime)
        self.experts = spec.expert.build(spec.latent or width, runtime, groups=spec.router.experts)
        shared = spec.shared_mlp or replace(spec.expert, hidden=spec.expert.hidden * spec.shared)
        self.shared_experts: Any = shared.build(width, runtime) if shared.hidden else None
        if spec.shared_gate:
            self.shared_expert_gate = Linear(width, 1, runtime)
        if spec.latent:
            self.fc1_latent_proj = Linear(width, spec.latent, runtime, bias=shared.bias)
            self.fc2_latent_proj = Linear(spec.latent, width, runtime, bias=shared.bias, axes=(None, "embed"))

    def extra_weights(self, which: nnx.filterlib.Filter) -> int:
        router, held = self.spec.router, sum(matrix.size for matrix in flops.weights(self.experts, which, "matrix"))
        return held // router.experts * (router.active - router.experts)

    def __call__(self, x: Hidden, real: Real) -> tuple[Hidden, Load]:
        x = self.jitter(x)
        chosen, weights, probabilities = self.gate(x)
        if self.spec.latent:
            y = self.fc2_latent_proj(self.dispatch(self.fc1_latent_proj(x), chosen, weights))
        else:
            y = self.dispatch(x, chosen, weights)
        if self.shared_experts is not None:
            shared = self.shared_experts(x)
            y += shared * jax.nn.sigmoid(self.shared_expert_gate(x)) if self.spec.shared_gate else shared
        return checkpoint_name(y, "moe_output"), load_of(chosen, probabilities, real)

    def dispatch(self, x: Hidden, chosen: Chosen, weights: Shares) -> Hidden:
        """The weighted sum of each token's chosen experts."""
        runtime, count = self.runtime, self.spec.router.experts
        if runtime.mesh is None:
            return _run_experts(self.experts, x, chosen, weights, count, self.spec)
        # The devices along the expert axes gather one another's tokens, run their own experts on them, and each
        # gets the sum for its own tokens back. All other axes only split the tokens.
        across = _names(runtime.spec([count], ["expert"])[0])
        tokens = partition(
            runtime.mesh, x.shape[:2], [runtime.mesh_axes("batch"), runtime.mesh_axes("sequence", "mlp")]
        )
        gathered = {axis: side for side, axes in enumerate(tokens) for axis in _names(axes) if axis in across}
        owned = PartitionSpec(across or None)

        @functools.partial(jax.shard_map, in_specs=(owned, tokens, tokens, tokens), out_specs=tokens, check_vma=False)
        def on_shard(experts: MLP, x: Hidden, chosen: Chosen, weights: Shares) -> Hidden:
            if not across:
                return _run_experts(experts, x, chosen, weights, count, self.spec)
            for axis, side in gathered.items():
                x, chosen, weights = jax.lax.all_gather((x, chosen, weights), axis, axis=side, tiled=True)
            local = count // jax.lax.axis_size(across)
            own_first = (chosen - local * jax.lax.axis_index(across)) % count
            with jax.named_scope(f"share={local / count}"):  # of the rows are these experts', for `easydel plan`
                y = _run_experts(experts, x, own_first, weights, local, self.spec)
            for axis, side in reversed(gathered.items()):
                y = jax.lax.psum_scatter(y, axis, scatter_dimension=side, tiled=True)
            return jax.lax.psum(y, tuple(axis for axis in across if axis not in gathered))

        return on_shard(self.experts, x, chosen, weights)


def load_of(chosen: Chosen, probabilities: Float[Array, "batch length experts"], real: Real) -> Load:
    """`real` may also count the tokens that each one stands for."""
    choices, counts = jax.nn.one_hot(chosen, probabilities.shape[-1]).sum(-2), real[..., None]
    return jnp.where(counts, counts * jnp.stack([choices, probabilities]), 0).sum((1, 2)) / jnp.maximum(real.sum(), 1)


def _names(axes: Any) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else axes or ()


def _run_experts(experts: MLP, x: Hidden, chosen: Chosen, weights: Shares, local: int, spec: ExpertsSpec) -> Hidden:
    """The weighted sum of each token's chosen experts, of which only the first `local` are here."""
    choices = chosen.ravel()
    order = jnp.argsort(choices)
    places = jnp.argsort(order).reshape(-1, chosen.shape[-1])
    factors = jnp.where(choices < local, weights.ravel(), 0).at[order].get(unique_indices=True)[:, None]
    rows = _spread(x.reshape(-1, x.shape[-1]), order, places)
    if spec.weigh_inputs:
        rows, factors = rows * factors, (choices < local)[order, None]
    rows = experts(rows, jnp.bincount(choices, length=spec.router.experts)[:local], factors)
    return _collect(rows, order, places).reshape(x.shape).astype(x.dtype)


@jax.custom_vjp
def _spread(tokens: Tokens, order: Order, places: Places) -> Rows:
    """A row for each choice of each token, sorted by expert. `places` says where they go."""
    return tokens[order // places.shape[1]]


@jax.custom_vjp
def _collect(rows: Rows, order: Order, places: Places) -> Tokens:
    """The sum of each token's rows."""
    return rows[places].sum(1, jnp.float32).astype(rows.dtype)


# Each is the other's transpose. JAX's own would be a scatter, which a GPU adds up in bfloat16 and in no fixed order.
_spread.defvjp(lambda x, *where: (_spread(x, *where), where), lambda where, d: (_collect(d, *where), None, None))
_collect.defvjp(lambda x, *where: (_collect(x, *where), where), lambda where, d: (_spread(d, *where), None, None))


def balancing_loss(loads: list[Load]) -> Float[Array, ""]:
    """The Switch Transformer's loss, over the tokens of all layers together as in transformers."""
    choices, probabilities = jnp.mean(jnp.stack(loads), 0)
    return len(choices) * (choices * probabilities).sum()
