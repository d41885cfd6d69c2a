"""A task engine that compiles a graph of nodes into one JAX step."""
