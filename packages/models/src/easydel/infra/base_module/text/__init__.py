"""Tokenizers and chat templates. Nothing here imports JAX."""

from .template import RULES, ChatTemplate
from .tokenizer import Tokenizer

__all__ = ["RULES", "ChatTemplate", "Tokenizer"]
