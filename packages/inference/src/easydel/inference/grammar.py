"""Replies that follow a JSON Schema, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import llguidance

from easydel.infra.base_module.text import Tokenizer

MAX_SCHEMA_BYTES = 100_000
# With free white space, a weak model writes it without end.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def cause(matcher: llguidance.LLMatcher) -> str:
    """Why it has failed, on one line and without the parser's state."""
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]


class Grammars:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._stop_ids = tokenizer, vocabulary, list(stop_ids)

    def matcher(self, schema: Mapping[str, Any]) -> llguidance.LLMatcher:
        """Says which tokens may come next. Each sample needs a `deep_copy` of its own."""
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            if len(text) > MAX_SCHEMA_BYTES:
                raise ValueError(f"it has {len(text):,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
            matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
            # Forced text may have no end. Each sample would be slow to find that out, while all others wait.
            trial = matcher.deep_copy()
            trial.consume_tokens(trial.compute_ff_tokens())
            trial.compute_bitmask()
            if trial.is_error():
                raise ValueError(cause(trial))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"The JSON Schema can't be used: {error}") from None
        return matcher

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        if self._tokenizer is None or not self._stop_ids:
            raise ValueError("the model needs a tokenizer with an end token")
        backend = self._tokenizer.backend
        size = max(self._vocabulary, backend.get_vocab_size())
        return llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._stop_ids)
