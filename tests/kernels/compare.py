"""The standard that every back end is held to."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@dataclass
class Case:
    """Shapes of the differentiated arguments and of the result. NumPy values among the options are traced."""

    shapes: dict
    result: tuple
    options: dict = field(default_factory=dict)
    edit: Callable = lambda arrays: arrays

    def draw(self, dtype="float32"):
        rng = np.random.default_rng(0)
        arrays = {name: rng.standard_normal(shape).astype(jnp.dtype(dtype)) for name, shape in self.shapes.items()}
        return self.edit(arrays), np.asarray(rng.standard_normal(self.result)).astype(jnp.dtype(dtype))

    def program(self, function):
        """A jitted (arrays, cotangent, traced options) -> value and gradients, and those options."""
        traced = {name: x for name, x in self.options.items() if isinstance(x, np.ndarray | np.generic)}

        def differentiate(arrays, d_out, traced):
            out, pull_back = jax.vjp(lambda arrays: function(**arrays, **self.options | traced), arrays)
            return {"value": out, **pull_back(d_out.astype(out.dtype))[0]}

        # XLA hands sums to YNNPACK on a CPU, which gets one wrong: of bfloat16 products, over two leading axes of
        # length 1. Splash has that sum with one row and one key head, and no TPU would run it so.
        interpreted = getattr(function, "keywords", {}).get("interpret")
        options = {"xla_cpu_experimental_ynn_fusion_type": ""} if interpreted else None
        return jax.jit(differentiate, compiler_options=options), traced

    def run(self, function, dtype="float32"):
        program, traced = self.program(function)
        # Accelerators round float32 products unless told otherwise.
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            results = program(*self.draw(dtype), traced)
        assert all(results[name].dtype == dtype for name in self.shapes)
        return {name: np.asarray(x, np.float64) for name, x in results.items()}

    def lower(self, function, dtype, platform):
        """The program's text, for a device that need not be here."""
        program, traced = self.program(function)
        shapes = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in self.shapes.items()}
        staged = program.trace(shapes, jax.ShapeDtypeStruct(self.result, dtype), traced)
        return staged.lower(lowering_platforms=(platform,)).as_text()

    def expect(self, oracle, dtype="float32"):
        arrays, d_out = jax.tree.map(lambda x: x.astype(np.float64), self.draw(dtype))
        value, gradients = oracle(d_out, **arrays, **self.options)
        return {"value": value, **gradients}


def assert_exact(case, function, oracle):
    """In float32, no element is off by more than 1e-5 of its array's largest; an array of zeros is all zeros."""
    found = case.run(function)
    for name, expected in case.expect(oracle).items():
        assert found[name].shape == expected.shape, name
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5 * abs(expected).max(), err_msg=name)


def assert_as_good_as_plain(case, function, plain, oracle):
    """In bfloat16, the error is at most twice the plain version's."""
    if function.keywords.get("platform") == "triton" and jax.devices()[0].platform == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16")
    found, baseline = case.run(function, "bfloat16"), case.run(plain, "bfloat16")
    for name, expected in case.expect(oracle, "bfloat16").items():
        error, allowed = np.linalg.norm(found[name] - expected), 2 * np.linalg.norm(baseline[name] - expected)
        # Where both are exact to float32, the ratio of their errors is chance.
        assert error <= max(allowed, 1e-6 * np.linalg.norm(expected)), name


def temporary_bytes(function, *shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes


def over(cases, slow=None):
    """Parametrize `case` by name."""
    fast = [pytest.param(case, id=name) for name, case in cases.items()]
    rest = [pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in (slow or {}).items()]
    return pytest.mark.parametrize("case", fast + rest)


def on(*back_ends):
    """Parametrize the `back_end` fixture."""
    return pytest.mark.parametrize("back_end", back_ends, indirect=True)
