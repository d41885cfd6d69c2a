"""The compiled step: the models, the optimizer and the graph that joins them to a method."""
