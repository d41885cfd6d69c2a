"""The registry of models and their configs."""
