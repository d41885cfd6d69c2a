"""The kinds of batch: what each makes of a row, and the arrays that it gives."""
