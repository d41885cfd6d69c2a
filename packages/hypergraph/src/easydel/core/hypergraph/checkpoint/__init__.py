"""A graph's state on disk, and whether a run may go on from it."""
