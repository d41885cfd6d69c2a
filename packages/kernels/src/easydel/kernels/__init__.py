"""Attention, loss, norm and expert kernels, with JAX, Pallas and Triton back ends behind one interface."""

from ._attention import attention
from ._grouped_matmul import grouped_matmul
from ._loss import linear_cross_entropy, token_logprobs
from ._platform import check_platform
from ._rms_norm import rms_norm

__all__ = ["attention", "check_platform", "grouped_matmul", "linear_cross_entropy", "rms_norm", "token_logprobs"]
