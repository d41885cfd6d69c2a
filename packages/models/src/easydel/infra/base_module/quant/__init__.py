"""Formats that a weight is stored in."""
