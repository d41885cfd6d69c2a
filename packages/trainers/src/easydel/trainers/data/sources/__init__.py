"""From an entry of `mixture.informs` to rows of named columns."""
