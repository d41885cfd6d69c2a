"""What a user declares: nodes, tasks and the graph that holds them."""
