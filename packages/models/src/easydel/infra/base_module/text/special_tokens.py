"""Adding special tokens to a tokenizer's files, as transformers' `add_special_tokens` does."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import tokenizers

from .token_lists import FILES, TokenLists, added_tokens_decoder, content_of

Given = Sequence[str] | Mapping[str, str | Sequence[str]]
_LISTS = ("extra_special_tokens", "additional_special_tokens")


class SpecialTokens(NamedTuple):
    named: dict[str, str]  # by role, such as eos_token
    unnamed: list[str]

    @classmethod
    def of(cls, given: Given | None) -> Self:
        roles = given if isinstance(given, Mapping) else {_LISTS[0]: given or ()}
        lists = [[tokens] if isinstance(tokens, str) else tokens for role, tokens in roles.items() if role in _LISTS]
        # By name, since the order of a mapping's keys must not decide the ids.
        named = {role: str(roles[role]) for role in sorted(roles) if role not in _LISTS}
        return cls(named, [token for tokens in lists for token in tokens])

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys([*self.named.values(), *self.unnamed]))

    def added_to(self, backend: tokenizers.Tokenizer, lists: TokenLists) -> dict[str, bytes]:
        """Adds them to `backend`, and gives the files that change. An added token that it has keeps its flags."""
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        new = [text for text in self.texts if text not in known]
        backend.add_special_tokens([tokenizers.AddedToken(text, special=True, normalized=False) for text in new])
        unnamed = list(dict.fromkeys([*filter(None, map(content_of, lists.unnamed)), *self.unnamed]))
        roles = lists.named | self.named
        config = {key: value for key, value in lists.config.items() if key not in _LISTS or isinstance(value, dict)}
        config |= roles | {_LISTS[1]: unnamed, "added_tokens_decoder": added_tokens_decoder(backend)}
        documents = {FILES[0]: config} | ({FILES[1]: roles | {_LISTS[1]: unnamed}} if lists.special_map else {})
        files = {name: json.dumps(values, indent=2).encode() for name, values in documents.items()}
        return files | {"tokenizer.json": backend.to_str().encode()}
