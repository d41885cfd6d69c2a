"""`easydel compare`: runs and scores, side by side. Nothing here imports JAX."""
