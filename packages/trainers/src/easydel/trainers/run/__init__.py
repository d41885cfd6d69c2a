"""A run as it goes: its folder, what that records, and the loop that fills it."""
