"""From rows to batches: tokenized, stored or streamed, and packed."""
