"""The optimizers. Each is a direction, followed by the same weight decay and schedule."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from easydel.infra.base_module.frozen import frozen_part
from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.infra.etils import EasyDeLOptimizers
from easydel.kernels import current_device
from easydel.trainers.step.adam_8bit import scale_by_adam_8bit

Transform: TypeAlias = optax.GradientTransformation


class Role(NamedTuple):
    """What an optimizer must know about a parameter."""

    kind: str
    stacked: int
    """The number of leading layer and expert axes."""


def build_optimizer(
    trainer: TrainerSettings, schedule: optax.Schedule, parameters: nnx.State, precision: jax.lax.PrecisionLike = None
) -> Transform:
    """The optimizer that a config's `trainer` section describes. `precision` is that of its own products, if any."""
    leaves = {".".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(parameters)}
    roles = {name: Role(getattr(leaf, "kind", "other"), getattr(leaf, "stacked", 0)) for name, leaf in leaves.items()}
    frozen = {name: mask for name, leaf in leaves.items() if (mask := frozen_part(leaf)) is not None}
    decayed = {name: role.kind not in ("norm", "bias") for name, role in roles.items()}
    chain = optax.chain(
        _direction(trainer, roles),
        optax.add_decayed_weights(trainer.weight_decay, decayed),
        optax.scale_by_learning_rate(schedule),
    )
    return _by_name(_sparing(chain, frozen), list(roles), precision)


def _sparing(inner: Transform, frozen: dict[str, np.ndarray]) -> Transform:
    """The frozen layers of a stack have no gradient, but weight decay would still move them."""

    def update(gradients: Any, state: Any, parameters: Any = None) -> Any:
        updates: Any
        updates, state = inner.update(gradients, state, parameters)
        # Adding -0.0 changes no bit, even of a -0.0.
        return updates | {name: jnp.where(mask, -0.0, updates[name]) for name, mask in frozen.items()}, state

    return Transform(inner.init, update)


def _direction(trainer: TrainerSettings, roles: dict[str, Role]) -> Transform:
    def given(**arguments: float | None) -> dict[str, Any]:
        """Those that the user set. The others keep this optimizer's own defaults."""
        return {name: value for name, value in arguments.items() if value is not None}

    b1, b2, eps = trainer.adam_beta1, trainer.adam_beta2, trainer.adam_epsilon
    if trainer.optimizer == "adamw_8bit":
        return scale_by_adam_8bit(**given(b1=b1, b2=b2, eps=eps))
    match name := EasyDeLOptimizers(trainer.optimizer):
        case EasyDeLOptimizers.ADAMW:
            return optax.scale_by_adam(**given(b1=b1, b2=b2, eps=eps))
        case EasyDeLOptimizers.LION:
            return optax.scale_by_lion(**given(b1=b1, b2=b2))
        case EasyDeLOptimizers.RMSPROP:
            options = {"decay": 0.99, **given(decay=b2, eps=eps)}
            return optax.scale_by_rms(**options, eps_in_sqrt=False)
        case EasyDeLOptimizers.ADAFACTOR:
            factored = optax.scale_by_factored_rms(**given(epsilon=eps))
            adafactor = optax.chain(factored, optax.clip_by_block_rms(1.0))
            return _per_matrix(lambda role, shape: adafactor, roles)
        case EasyDeLOptimizers.MUON:
            adam = optax.scale_by_adam(**given(b1=b1, b2=b2, eps=eps))
            return _per_matrix(
                lambda role, shape: _muon(shape) if role.kind == "matrix" and len(shape) == 2 else adam, roles
            )
        case EasyDeLOptimizers.MARS:
            from eformer.optimizers._tx.mars import scale_by_mars

            return scale_by_mars(**given(b1=b1, b2=b2, eps=eps), max_grad_norm=0)
        case EasyDeLOptimizers.QUAD | EasyDeLOptimizers.SKEW:
            from eformer.optimizers._tx import white_kron

            scale_by = white_kron.scale_by_quad if name is EasyDeLOptimizers.QUAD else white_kron.scale_by_skew
            options = given(b1=b1)
            return _per_matrix(
                lambda role, shape: scale_by(**options, dtype=jnp.float32, block_size=min(256, max(shape, default=1))),
                roles,
            )


def _muon(shape: tuple[int, ...]) -> Transform:
    """Orthogonalised momentum, scaled to the size of an AdamW update so that one learning rate serves both."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=0, output_axis=1)
    return optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=axes), optax.scale(0.2 * math.sqrt(max(shape)))
    )


def _per_matrix(choose: Callable[[Role, tuple[int, ...]], Transform], roles: dict[str, Role]) -> Transform:
    """Gives every layer and every expert of a stacked parameter an optimizer of its own."""

    def mapped(method: str, name: str, parameter: jax.Array) -> Callable[..., Any]:
        role = roles[name]
        function = getattr(choose(role, parameter.shape[role.stacked :]), method)
        for _ in range(role.stacked):
            function = jax.vmap(function)
        return function

    def init(parameters: Any) -> Any:
        return {name: mapped("init", name, value)(value) for name, value in parameters.items()}

    def update(gradients: Any, state: Any, parameters: Any = None) -> Any:
        done = {
            name: mapped("update", name, value)(gradients[name], state[name], value)
            for name, value in parameters.items()
        }
        return {name: pair[0] for name, pair in done.items()}, {name: pair[1] for name, pair in done.items()}

    return Transform(init, update)


def _by_name(inner: Transform, names: list[str], precision: jax.lax.PrecisionLike) -> Transform:
    """Shows `inner` one flat dict of arrays, which also names its state plainly in checkpoints."""
    precision = current_device().precision(jnp.float32, precision)
    name = getattr(precision, "name", "").lower() or precision

    def flat(tree: Any) -> dict[str, jax.Array]:
        return dict(zip(names, jax.tree.leaves(tree), strict=True))

    def update(gradients: Any, state: Any, parameters: Any = None) -> Any:
        with jax.default_matmul_precision(name) if name else contextlib.nullcontext():
            updates, state = inner.update(flat(gradients), state, flat(parameters))
        return jax.tree.unflatten(jax.tree.structure(gradients), [updates[name] for name in names]), state

    return Transform(lambda parameters: inner.init(flat(parameters)), update)
