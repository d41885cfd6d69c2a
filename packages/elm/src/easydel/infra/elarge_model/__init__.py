"""ELM configs and the easydel command, with no JAX."""
