"""A Flax NNX model zoo that reads and writes Hugging Face folders."""
