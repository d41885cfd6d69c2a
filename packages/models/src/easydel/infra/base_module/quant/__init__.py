"""Formats that a frozen kernel is stored in."""

from .format import QuantizedKernel, WeightFormat

__all__ = ["QuantizedKernel", "WeightFormat"]
