"""Turns the configs of Axolotl, LLaMA-Factory and TRL into ours. Each of those has a file of rules."""

from .conversion import DIALECTS, Conversion, convert
from .table import markdown

__all__ = ["DIALECTS", "Conversion", "convert", "markdown"]
