"""What a process does on its machine before a model loads, to train it or to run it."""
