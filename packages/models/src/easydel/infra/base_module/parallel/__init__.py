"""The device mesh, and what lies on it."""
