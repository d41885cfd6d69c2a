"""Decoding: the loop, and the choice of each token."""
