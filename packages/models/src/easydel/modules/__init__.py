"""The model zoo. Families register themselves when the registry first asks for them."""

from easydel.infra.base_module.parallel.mesh import build_mesh

from .auto import load_model

__all__ = ["build_mesh", "load_model"]
