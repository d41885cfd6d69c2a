"""Predictions for rows, and the metrics that judge them: for `eval`, `predict` and the evaluations of a run."""
