"""From a run folder to a model that others load."""
