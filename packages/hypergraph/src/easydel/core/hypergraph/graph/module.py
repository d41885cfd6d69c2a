"""A Flax module as a node, with its optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..rounding import round_stochastically, rounding_noise
from .nodes import Forward, Node, Outputs
from .placement import where_it_divides


def is_variable(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Variable)


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def value_of(variable: Any) -> Any:
    """A module's state may hold bare arrays beside its variables."""
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _is_narrow(weight: Any) -> bool:
    return jnp.issubdtype(weight.dtype, jnp.floating) and weight.dtype.itemsize < 4


def widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if _is_narrow(array) else array


class ModuleNode(Node):
    """A Flax NNX module in the compiled step. `forward` must reach it through `node.module`.

    Args:
        optimizer: Updates the variables that `trainable`, an NNX filter, selects. Without one the module is frozen,
            and stays in evaluation mode.
        learning_rate: The optimizer's rate or schedule, only to report it.
        clip_grad: The largest norm of this module's gradient. Cheaper than clipping in the optimizer, since the step
            has that norm already.
        dropout: False keeps dropout off while the module trains.
        save_frozen: False leaves parameters that aren't trained out of checkpoints.
        stochastic_rounding: True rounds 16-bit weights stochastically and keeps their gradients in 16 bits. Otherwise
            their gradients are float32, and so is a remainder that holds what rounding has taken from them.
    """

    traced = True

    def __init__(
        self,
        module: nnx.Module,
        forward: Forward | None = None,
        optimizer: optax.GradientTransformation | None = None,
        *,
        trainable: nnx.filterlib.Filter = nnx.Param,
        learning_rate: float | optax.Schedule | None = None,
        clip_grad: float | None = None,
        dropout: bool = True,
        save_frozen: bool = True,
        stochastic_rounding: bool = False,
        keep: bool = False,
    ) -> None:
        super().__init__(forward, keep=keep)
        if not isinstance(module, nnx.Module):
            raise ValueError(f"a ModuleNode takes an nnx.Module, not {type(module).__name__}; nnx.bridge wraps Linen's")
        if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(f"optimizer must be an Optax transformation such as optax.adam(1e-3), not {optimizer!r}")
        if clip_grad is not None and clip_grad < 0:
            raise ValueError(f"clip_grad must be positive, or 0 or None for no clipping, not {clip_grad!r}")
        self.module = module
        self.optimizer, self.trainable, self.learning_rate = optimizer, trainable, learning_rate
        self.clip_grad, self.dropout, self.save_frozen = clip_grad, dropout, save_frozen
        self.stochastic_rounding = stochastic_rounding
        # The leaves of `_new_slots`, made when training first needs them. A flat list is cheap to pass to each step.
        self.optimizer_slots: list[jax.Array] | None = None
        self._slot_layout: tuple[Any, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slot_layout": None}  # Shardings name this process's devices.

    def forward_impl(self, x: Outputs) -> Any:
        """Without a forward, the output is the module itself, for other traced nodes to call."""
        return self._forward(self, x) if self._forward else self.module

    def state_dict(self) -> dict[str, Any]:
        state = {"module": self.named_weights(self.save_frozen)}
        if self.optimizer_slots is not None:
            state["optimizer"] = dict(zip(named_leaves(self.abstract_slots()), self.optimizer_slots, strict=True))
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, variable in self.named_variables(frozen=True).items():
            parts = named_leaves({name: value_of(variable)})
            if parts.keys() & state["module"].keys():
                leaves = [state["module"].get(key, leaf) for key, leaf in parts.items()]
                variable.set_raw_value(jax.tree.unflatten(jax.tree.structure(value_of(variable)), leaves))
        slots = state.get("optimizer")
        self.optimizer_slots = [slots[key] for key in named_leaves(self.abstract_slots())] if slots else None

    def trained_params(self) -> nnx.State:
        params = nnx.state(self.module, nnx.All(nnx.Variable, self.trainable))
        if not jax.tree.leaves(params):
            raise ValueError(f"node {self.uid!r} has an optimizer, but its `trainable` filter selects no variable")
        return params

    def named_variables(self, frozen: bool) -> dict[str, nnx.Variable]:
        """Random streams are left out: every step seeds them anew."""
        changing = nnx.Any(nnx.Not(nnx.Param), self.trainable if self.optimizer else False)
        wanted = nnx.All(nnx.Variable, nnx.Not(nnx.RngState), True if frozen else changing)
        return named_leaves(nnx.state(self.module, wanted), is_variable)

    def named_weights(self, frozen: bool) -> dict[str, Any]:
        return named_leaves({name: value_of(variable) for name, variable in self.named_variables(frozen).items()})

    def _new_slots(self, params: nnx.State) -> dict[str, Any]:
        """The optimizer's state, the number of updates, and what rounding has taken from 16-bit weights."""
        assert self.optimizer is not None
        narrow = {name: w for name, w in named_leaves(params).items() if _is_narrow(w) and not self.stochastic_rounding}
        return {
            "state": self.optimizer.init(jax.tree.map(widen, params)),
            "updates": jnp.zeros((), jnp.int32),
            "remainder": {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in narrow.items()},
        }

    def abstract_slots(self) -> dict[str, Any]:
        """The slots' shapes, each sharded like the weight that it belongs to."""
        params = self.trained_params()
        weights = named_leaves(params)
        layout = [(name, w.shape, w.dtype, w.sharding) for name, w in weights.items()]
        signature = self.optimizer, self.stochastic_rounding, layout
        if self._slot_layout is None or self._slot_layout[0] != signature:
            first = next(iter(weights.values())).sharding
            whole = jax.NamedSharding(first.mesh, jax.P()) if isinstance(first, jax.NamedSharding) else first

            def place(path: Any, slot: Any) -> jax.ShapeDtypeStruct:
                where = path_name(path)
                named = {name: len(name) for name in weights if where.endswith(f".{name}")}
                alike = [n for n, w in weights.items() if w.shape == slot.shape or (n in named and w.ndim == slot.ndim)]
                owner = max(alike, key=lambda name: named.get(name, 0), default=None)
                sharding = where_it_divides(weights[owner].sharding, slot.shape) if owner else whole
                return jax.ShapeDtypeStruct(slot.shape, slot.dtype, sharding=sharding)

            self._slot_layout = signature, jax.tree.map_with_path(place, jax.eval_shape(self._new_slots, params))
        return self._slot_layout[1]

    def ensure_slots(self) -> None:
        abstract = jax.tree.leaves(self.abstract_slots())
        shardings = [slot.sharding for slot in abstract]
        if self.optimizer_slots is None:
            create = jax.jit(lambda params: jax.tree.leaves(self._new_slots(params)), out_shardings=shardings)
            self.optimizer_slots = create(self.trained_params())
        elif [slot.shape for slot in self.optimizer_slots] != [slot.shape for slot in abstract]:
            raise ValueError(f"{self.uid!r} has another optimizer or other weights now; give it a new ModuleNode")
        elif [slot.sharding for slot in self.optimizer_slots] != shardings:
            self.optimizer_slots = jax.device_put(self.optimizer_slots, shardings)

    def optimize(self, params: nnx.State, grads: nnx.State, slots: Any, norm: jax.Array) -> tuple[nnx.State, Any]:
        """One update, in float32 whatever the weights' type, so that steps below their precision still add up."""
        assert self.optimizer is not None
        grads = jax.tree.map(widen, grads)
        if self.clip_grad:
            factor = self.clip_grad / jnp.maximum(norm, self.clip_grad)
            grads = jax.tree.map(lambda grad: grad * factor, grads)
        remainder = dict(slots["remainder"])

        def exact(path: Any, weight: jax.Array) -> jax.Array:
            return widen(weight) + remainder[path_name(path)] if path_name(path) in remainder else widen(weight)

        def rounded(path: Any, weight: jax.Array, new: jax.Array) -> jax.Array:
            if not _is_narrow(weight):
                return new
            if self.stochastic_rounding:
                noise = rounding_noise(new.shape, slots["updates"], path_name(path))
                return round_stochastically(new, weight.dtype, noise)
            # XLA may drop a cast down and back up, but never reduce_precision.
            nearest = jax.lax.reduce_precision(new, jnp.finfo(weight.dtype).nexp, jnp.finfo(weight.dtype).nmant)
            remainder[path_name(path)] = new - nearest
            return nearest.astype(weight.dtype)

        wide = jax.tree.map_with_path(exact, params)
        updates, state = self.optimizer.update(grads, slots["state"], wide)
        params = jax.tree.map_with_path(rounded, params, optax.apply_updates(wide, updates))
        return params, {"state": state, "updates": slots["updates"] + 1, "remainder": remainder}

    def state_template(self) -> dict[str, Any]:
        """A state shaped like the one to load, whose arrays say where the loaded ones go."""
        slots = named_leaves(self.abstract_slots()) if self.optimizer else {}
        return {"module": self.named_weights(frozen=True), "optimizer": slots}

    def reconcile_state(self, saved: Any) -> tuple[Any, list[str]]:
        """The part of a saved state that this node can take, and what doesn't match."""
        if not isinstance(saved, dict) or "module" not in saved:
            return self.state_dict(), ["the saved node is not a module"]
        template, needed = self.state_template(), self.named_weights(self.save_frozen)
        problems = [f"{key} is not saved" for key in needed if key not in saved["module"]]
        module = {}
        for key, array in saved["module"].items():
            if key not in template["module"]:
                problems.append(f"{key} is not in the module")
            elif (shape := jnp.shape(template["module"][key])) != (found := getattr(array, "shape", ())):
                problems.append(f"{key} has shape {shape}, but {found} was saved")
            else:
                module[key] = array
        slots = saved.get("optimizer") if self.optimizer else None
        if slots and {k: v.shape for k, v in slots.items()} != {k: v.shape for k, v in template["optimizer"].items()}:
            problems.append("the saved state is another optimizer's")
            slots = None
        return {**saved, "module": module, "optimizer": slots}, problems
