"""Fused attention, loss and matrix kernels for JAX, Pallas and Triton."""
