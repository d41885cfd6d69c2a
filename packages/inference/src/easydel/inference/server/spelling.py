"""Single tokens as log-probabilities show them."""

import llguidance

from easydel.infra.base_module.text import Tokenizer


class Spelling:
    """A token may hold part of a character, whose bytes the tokenizer's own `decode` would lose."""

    def __init__(self, tokenizer: Tokenizer):
        self._backend = backend = tokenizer.backend
        self.special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self._table: llguidance.LLTokenizer | None
        try:
            self._table = llguidance.LLTokenizer(backend.to_str(), slices=[])
        except ValueError:  # It reads byte-level and byte-fallback vocabularies, and only those split characters.
            self._table = None

    def bytes(self, token: int) -> bytes:
        if (name := self._backend.id_to_token(token)) is None:  # A model may have more rows than there are tokens.
            return b""
        if self._table:
            return self._table.decode_bytes([token]) or b"\xff"  # It takes that byte for a mark of its own.
        return name.replace("▁", " ").encode()

    def text(self, token: int) -> str:
        """Distinct for distinct bytes, so it can be a key."""
        spelt = self.bytes(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def finite(logprob: float) -> float:
    """JSON has no infinity, so OpenAI writes -9999 for the impossible."""
    return max(-9999.0, float(logprob))
