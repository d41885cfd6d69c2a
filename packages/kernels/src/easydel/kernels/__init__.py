"""Attention, paged attention, recurrence, loss, norm and expert kernels, with JAX, Pallas and Triton back ends."""

from ._attention import attention
from ._choice import recording_choices
from ._device import Device, compiling_for, current_device
from ._float8 import float8_matmul
from ._grouped_matmul import grouped_matmul
from ._loss import linear_cross_entropy, token_logprobs
from ._paged_attention import Pages, paged_attention
from ._platform import check_platform
from ._recurrence import gated_delta_rule, mamba2_scan
from ._rms_norm import rms_norm

__all__ = [
    "Device",
    "Pages",
    "attention",
    "check_platform",
    "compiling_for",
    "current_device",
    "float8_matmul",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "mamba2_scan",
    "paged_attention",
    "recording_choices",
    "rms_norm",
    "token_logprobs",
]
