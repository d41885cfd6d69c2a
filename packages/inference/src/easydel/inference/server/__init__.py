"""An OpenAI-compatible server over the engine. It needs the `serve` extra, but not JAX."""

from .process import serve

__all__ = ["serve"]
