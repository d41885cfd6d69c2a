"""The compiled step: forward, backward over the micro-batches, and a guarded update, in one donated program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..graph.graph import ExecutableGraph
from ..graph.module import ModuleNode, is_variable, named_leaves, path_name, value_of, widen
from ..graph.nodes import LossNode, Node, Outputs, Scope
from ..graph.precision import cast_floats
from ..rounding import round_stochastically, rounding_noise

# Returning an output this small costs less than compiling again for a read that the code didn't show.
_SMALL_OUTPUT_BYTES = 1 << 20


class NeedsInput(BaseException):
    """Abandons a trace that reads a host node which has not run. No `except Exception` in a forward can catch it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Report:
    """A step's numbers, packed so that reading them all is one transfer."""

    packed: Any = None
    loss_names: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    scalar_names: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def pack(cls, losses: dict[str, tuple[Any, Any]], scalars: dict[str, Any]) -> Report:
        numbers = [*itertools.chain(*losses.values()), *scalars.values()]
        return cls(jnp.array(numbers, jnp.float32) if numbers else None, tuple(losses), tuple(scalars))

    def is_ready(self) -> bool:
        return self.packed is None or self.packed.is_ready()

    def unpack(self) -> tuple[dict[str, tuple[float, float]], dict[str, float]]:
        """Waits for the step. Gives each loss as (sum, count), and scalars such as `grad_norm`."""
        numbers = iter(() if self.packed is None else np.asarray(self.packed).tolist())
        losses = {name: (next(numbers), next(numbers)) for name in self.loss_names}
        return losses, dict(zip(self.scalar_names, numbers, strict=True))


class _Pass(NamedTuple):
    losses: dict[str, tuple[jax.Array, jax.Array]]
    outputs: dict[str, Any]
    changed: dict[str, Any]  # Variables that the forward pass wrote, such as batch statistics.


def _signature(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, tree)


def _refill(tree: Any, values: Any) -> Any:
    """A new tree or variable with the structure and metadata of `tree`, and the arrays of `values`."""
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(values))


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
    return total / jnp.where(count > 0, count, 1)


def _add(path: Any, total: jax.Array, gradient: jax.Array, turn: jax.Array) -> jax.Array:
    """A 16-bit sum is rounded stochastically, or the later of many micro-batches would be lost in it."""
    exact = widen(total) + gradient
    if exact.dtype == total.dtype:
        return exact
    return round_stochastically(exact, total.dtype, rounding_noise(total.shape, turn, f"sum of {path_name(path)}"))


def _sum_of_squares(tree: Any) -> Any:
    return sum(jnp.sum(jnp.square(jnp.abs(widen(leaf)))) for leaf in jax.tree.leaves(tree))


class Step:
    """A task's traced nodes, bound to their modules' variables.

    The variables stay the only home of the weights: each call reads them, donates the trained ones and writes the
    results back, so a module is live between any two steps.
    """

    def __init__(self, egraph: ExecutableGraph, *, train: bool, returned: frozenset[str], return_small: bool) -> None:
        graph = egraph.graph
        self.nodes, self.edges, self.returned, self.return_small = egraph.nodes, egraph.edges, returned, return_small
        self.placement, self.compiler_options = graph.placement, dict(graph.compiler_options)
        self.compiler = graph.compiler
        self.dtype = graph.autocast_dtype if graph.is_autocast_enabled() else None
        self.modules = {name: node for name, node in self.nodes.items() if isinstance(node, ModuleNode)}
        self.losses = {name: node for name, node in self.nodes.items() if isinstance(node, LossNode)}
        self.learning = {name: node for name, node in self.modules.items() if train and node.optimizer}
        self.optimized = self.learning if self.losses else {}
        self.scaler = graph.grad_scaler if self.optimized and graph.is_grad_scaler_enabled() else None

        # One split for all modules, so that a variable which several of them share is one argument.
        self.graphdef, state = nnx.split({name: node.module for name, node in self.modules.items()})
        self.variables = named_leaves(state, is_variable)
        self.structure = jax.tree.structure(state, is_variable)
        self.params = {name: node.trained_params() for name, node in self.optimized.items()}
        names = {id(variable): name for name, variable in self.variables.items()}
        self.owned = {
            name: [names[id(variable)] for variable in jax.tree.leaves(params, is_variable)]
            for name, params in self.params.items()
        }
        for (first, mine), (second, theirs) in itertools.combinations(self.owned.items(), 2):
            if both := set(mine) & set(theirs):
                raise ValueError(f"nodes {first!r} and {second!r} both optimize {min(both)}; keep one optimizer for it")
        self.trained = {name: self.variables[name] for owned in self.owned.values() for name in owned}
        self.narrow = {
            key for name, node in self.optimized.items() if node.stochastic_rounding for key in self.owned[name]
        }
        self.fixed = {
            name: variable
            for name, variable in self.variables.items()
            if name not in self.trained and not isinstance(variable, nnx.RngState)
        }
        self.programs: dict[Any, Any] = {}
        self.before_compile: Callable[[jax.stages.Lowered, bool], None] | None = None  # True: it has another shape.

    def identity(self) -> list[Any]:
        """Two steps with equal identities may share their compiled programs."""
        values = [value_of(variable) for variable in (self.trained | self.fixed).values()]
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(values)]
        optimizers = [(n.optimizer, n.clip_grad, n.learning_rate, n.dropout) for n in self.learning.values()]
        settings = [self.returned, self.return_small, self.placement, self.dtype, self.scaler, optimizers]
        return [self.graphdef, self.owned, self.narrow, _signature(values), shardings, self.compiler_options, *settings]

    def __call__(self, batches: list[dict[str, Any]], clock: tuple[int, int, int]) -> tuple[Report, dict[str, Any]]:
        slots = {name: node.optimizer_slots for name, node in self.optimized.items()}
        arguments = self._arguments(slots, batches, clock)
        if (program := self.programs.get(signature := _signature(batches))) is None:
            lowered = self._lower(arguments)
            if self.before_compile:
                self.before_compile(lowered, bool(self.programs))
            program = self.programs[signature] = self.compiler(lowered)
        trained, slots, changed, scale, report, outputs = program(*arguments)
        if changed and self.placement.mesh:
            changed = jax.device_put(changed, _shardings({name: value_of(self.fixed[name]) for name in changed}))
        for name, value in (trained | changed).items():
            self.variables[name].set_raw_value(value)
        for name, node in self.optimized.items():
            node.optimizer_slots = slots[name]
        if self.scaler:
            self.scaler.state = scale
        return report, outputs

    def lower(self, batches: list[dict[str, Any]]) -> jax.stages.Lowered:
        slots = {name: jax.tree.leaves(node.abstract_slots()) for name, node in self.optimized.items()}
        return self._lower(self._arguments(slots, batches, (0, 0, 0)))

    def _arguments(self, slots: Any, batches: list[dict[str, Any]], clock: tuple[int, int, int]) -> tuple[Any, ...]:
        return (
            {name: variable.get_raw_value() for name, variable in self.trained.items()},
            slots,
            {name: value_of(variable) for name, variable in self.fixed.items()},
            self.scaler.state if self.scaler else None,
            batches,
            np.array(clock, np.uint32),
            np.array([node.weight for node in self.losses.values()], np.float32),
        )

    def _lower(self, arguments: tuple[Any, ...]) -> jax.stages.Lowered:
        mesh = self.placement.mesh
        options: dict[str, Any] = {"compiler_options": self.compiler_options}
        if mesh:
            whole = self.placement.replicated
            outputs = whole if self.placement.spans_processes else None  # A process reads only what it holds.
            options["out_shardings"] = *_shardings(arguments[:2]), None, whole, whole, outputs
        else:  # Shapes alone then give the same program as arrays do, whether or not those are committed.
            home = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
            if all(getattr(leaf, "sharding", None) in (None, home) for leaf in jax.tree.leaves(arguments)):
                options["in_shardings"] = home

        def hypergraph_step(*arguments: Any) -> Any:
            return self._step(*arguments)

        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
            return jax.jit(hypergraph_step, donate_argnums=(0, 1), **options).lower(*arguments)

    # Everything below runs under the trace.

    def _step(self, trained: Any, slots: Any, fixed: Any, scale: Any, batches: Any, clock: Any, weights: Any) -> Any:
        factors = dict(zip(self.losses, weights * scale[0] if self.scaler else weights, strict=True))
        gradient = self._one_pass if len(batches) == 1 else self._accumulate
        grads, (losses, outputs, changed) = gradient(trained, fixed, batches, clock, factors)
        outputs |= {name: _mean(*loss) for name, loss in losses.items()}
        scalars: dict[str, Any] = {}
        if self.optimized:
            if self.scaler:
                grads = jax.tree.map(lambda grad: grad / scale[0], grads)
            trained, slots, finite, scalars = self._update(trained, slots, grads)
            changed = jax.tree.map(functools.partial(jnp.where, finite), changed, {n: fixed[n] for n in changed})
            if self.scaler:
                scalars["loss_scale"], scale = scale[0], self.scaler.advance(scale, finite)
        return trained, slots, changed, scale, Report.pack(losses, scalars), outputs

    def _differentiate(self, forward: Callable[[Any], _Pass], trained: Any, factors: Any, counts: Any) -> Any:
        def objective(trained: Any) -> tuple[Any, _Pass]:
            result = forward(trained)
            terms = [
                factors[name] * _mean(total, counts[name] if counts else jax.lax.stop_gradient(count))
                for name, (total, count) in result.losses.items()
            ]
            return sum(terms), result

        if not self.optimized:
            return {}, forward(trained)
        grads, result = jax.grad(objective, has_aux=True)(trained)
        return self._widened(grads), result

    def _widened(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """By trained variable, in the type in which its gradient is kept."""
        return {name: x if name in self.narrow else jax.tree.map(widen, x) for name, x in arrays.items()}

    def _one_pass(self, trained: Any, fixed: Any, batches: Any, clock: Any, factors: Any) -> tuple[Any, _Pass]:
        return self._differentiate(lambda t: self._forward(t, fixed, batches[0], clock, 0), trained, factors, None)

    def _accumulate(self, trained: Any, fixed: Any, batches: Any, clock: Any, factors: Any) -> tuple[Any, _Pass]:
        """Sums gradients over one scan for each run of equally shaped micro-batches."""
        forward = jax.jit(lambda *arguments: self._forward(*arguments))  # Its cache keeps the model to one trace.
        numbered = [(batch, np.uint32(index)) for index, batch in enumerate(batches)]
        runs = [
            jax.tree.map(lambda *leaves: jnp.stack(leaves), *run) for _, run in itertools.groupby(numbered, _signature)
        ]

        # The counts come first. Whatever they don't depend on, which is normally the whole model, is dead code here.
        def count(micro: Any) -> Any:
            result = forward(trained, fixed, micro[0], clock, micro[1])
            written.update(result.changed)
            return {name: count for name, (_, count) in result.losses.items()}

        written: dict[str, Any] = {}
        counts = jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(), *(jax.lax.map(count, run) for run in runs))

        def add(carry: Any, micro: Any) -> Any:
            total, state = carry
            grads, result = self._differentiate(
                lambda trained: forward(trained, fixed | state, micro[0], clock, micro[1]), trained, factors, counts
            )
            turn = clock[2] * len(batches) + micro[1]
            total = jax.tree.map_with_path(functools.partial(_add, turn=turn), total, grads)
            return (total, state | result.changed), (result.losses, result.outputs)

        carry = jax.tree.map(jnp.zeros_like, self._widened(trained)), {n: fixed[n] for n in written}
        results = []
        for run in runs:
            carry, result = jax.lax.scan(add, carry, run)
            results.append(result)

        def join(*stacks: jax.Array) -> Any:
            if len({stack.shape[2:] for stack in stacks}) > 1:
                return list(itertools.chain(*stacks))
            return jnp.concatenate([s.reshape(-1, *s.shape[2:]) for s in stacks])

        losses, outputs = zip(*results, strict=True)
        common = set.intersection(*map(set, outputs))  # An output may be small enough in one shape only.
        outputs = tuple({name: part[name] for name in common} for part in outputs)
        losses = jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(), *losses)
        return carry[0], _Pass(losses, jax.tree.map(join, *outputs), carry[1])

    def _update(self, trained: Any, slots: Any, grads: Any) -> tuple[Any, Any, jax.Array, dict[str, Any]]:
        """One pass over the gradients finds their norm, which also tells whether they are all finite."""
        squares = {name: _sum_of_squares([grads[key] for key in owned]) for name, owned in self.owned.items()}
        scalars = {"grad_norm": jnp.sqrt(sum(squares.values()))}
        finite = jnp.isfinite(scalars["grad_norm"])
        structured = {name: _refill(node.abstract_slots(), slots[name]) for name, node in self.optimized.items()}
        for name, node in self.optimized.items():
            if (rate := node.learning_rate) is not None:
                rate = rate(structured[name]["updates"]) if callable(rate) else rate
                scalars[f"learning_rate/{name}" if "learning_rate" in scalars else "learning_rate"] = jnp.float32(rate)

        def apply(trained: Any, slots: Any) -> tuple[Any, Any]:
            trained, slots = dict(trained), dict(slots)
            for name, node in self.optimized.items():
                owned, old = self.owned[name], slots[name]
                params, gradient = (_refill(self.params[name], [t[key] for key in owned]) for t in (trained, grads))
                params, new = node.optimize(params, gradient, _refill(structured[name], old), jnp.sqrt(squares[name]))
                trained.update(zip(owned, map(value_of, jax.tree.leaves(params, is_variable)), strict=True))
                slots[name] = [jnp.asarray(a, b.dtype) for a, b in zip(jax.tree.leaves(new), old, strict=True)]
            return trained, slots

        # Each compiler updates in place in one of the two forms, and copies weights and state in the other.
        if self.placement.on_cpu:
            trained, slots = jax.lax.cond(finite, apply, lambda *unchanged: unchanged, trained, slots)
        else:
            trained, slots = jax.tree.map(functools.partial(jnp.where, finite), apply(trained, slots), (trained, slots))
        return trained, slots, finite, scalars

    def _forward(self, trained: Any, fixed: Any, batch: dict[str, Any], clock: Any, micro_batch: Any) -> _Pass:
        losses = {}

        def compute(scope: Scope, name: str) -> Any:
            node = self.nodes[name]
            if not node.traced:
                raise NeedsInput(name)
            output = node.forward_impl(Outputs(scope, functools.partial(self._autocast, node)))
            if name in self.losses:
                losses[name] = _sum_and_count(name, output)
                return _mean(*losses[name])
            return output

        scope = Scope(self.nodes, compute, self.edges, tuple(clock), micro_batch, dict(batch))
        values = trained | fixed
        with self._modules_holding(values, scope) as modules:
            outputs = {name: scope[name] for name, node in self.nodes.items() if node.traced}
            after = named_leaves(nnx.state(modules, nnx.All(nnx.Variable, nnx.Not(nnx.Param))), is_variable)
        changed = {
            name: jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), value_of(after[name]), old)
            for name, old in fixed.items()
            if name in after and value_of(after[name]) is not old
        }
        returned = {n: self._autocast(None, n, value) for n, value in outputs.items() if self._returns(n, value)}
        return _Pass(losses, returned, changed)

    def _returns(self, name: str, output: Any) -> bool:
        leaves = jax.tree.leaves(output)
        if name in self.losses or not all(isinstance(leaf, jax.Array | np.ndarray | int | float) for leaf in leaves):
            return False
        if name in self.returned:
            return True
        small = sum(jnp.size(leaf) * jnp.result_type(leaf).itemsize for leaf in leaves) <= _SMALL_OUTPUT_BYTES
        return self.return_small and small and not isinstance(output, nnx.Module)

    def _autocast(self, reader: Node | None, name: str, value: Any) -> Any:
        """Modules read the compute type; everything else reads their outputs in float32."""
        if self.dtype is None or isinstance(value, nnx.Module):
            return value
        if isinstance(reader, ModuleNode):
            return cast_floats(value, self.dtype)
        return cast_floats(value, jnp.float32) if name in self.modules else value

    @contextlib.contextmanager
    def _modules_holding(self, values: dict[str, Any], scope: Scope) -> Iterator[dict[str, nnx.Module]]:
        """Gives each node a copy of its module that holds the traced values, in the right mode and freshly seeded."""

        def traced(name: str, variable: Any) -> Any:
            if isinstance(variable, nnx.RngKey):
                return _refill(variable, jax.random.split(scope.key(name), value_of(variable).shape))
            if isinstance(variable, nnx.RngState):
                return _refill(variable, jnp.zeros(value_of(variable).shape, value_of(variable).dtype))
            cast = self.dtype is not None and (name in self.trained or isinstance(variable, nnx.Param))
            return _refill(variable, cast_floats(values[name], self.dtype) if cast else values[name])

        variables = itertools.starmap(traced, self.variables.items())
        modules = nnx.merge(self.graphdef, jax.tree.unflatten(self.structure, variables))
        for name in sorted(modules, key=lambda name: name in self.learning):  # A shared part trains if any owner does.
            node = self.learning.get(name)
            modules[name].train() if node and node.dropout else modules[name].eval()
            if node and not node.dropout:
                modules[name].set_attributes(use_running_average=False, raise_if_not_found=False)
        originals = {name: node.module for name, node in self.modules.items()}
        try:
            for name, node in self.modules.items():
                node.module = modules[name]
            yield modules
        finally:
            for name, node in self.modules.items():
                node.module = originals[name]


def _sum_and_count(name: str, output: Any) -> tuple[jax.Array, jax.Array]:
    pair = output if isinstance(output, tuple | list) and len(output) == 2 else (output, 1)
    if not all(isinstance(part, jax.Array | np.generic | int | float) and jnp.ndim(part) == 0 for part in pair):
        found = jax.tree.map(lambda leaf: f"shape {jnp.shape(leaf)}", output)
        raise ValueError(f"loss {name!r} must give a scalar or a (sum, count) pair of scalars, not {found}")
    return jnp.asarray(pair[0], jnp.float32), jnp.asarray(pair[1], jnp.float32)
