"""Formats that a frozen kernel is stored in."""

from .format import QuantizedKernel, WeightFormat
from .published import PublishedFormat

__all__ = ["PublishedFormat", "QuantizedKernel", "WeightFormat"]
