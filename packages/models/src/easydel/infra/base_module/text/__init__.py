"""Tokenizers and chat templates. Nothing here imports JAX."""

from .template import ChatTemplate
from .tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Tokenizer"]
