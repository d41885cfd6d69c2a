"""Reading and writing config files."""
