"""The tokens that are listed beside tokenizer.json. They join it as in transformers' generic tokenizer class."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers

from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json

FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which those that the vocabulary lacks get their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


@dataclass(frozen=True)
class TokenLists:
    """The values of `FILES`. A config with `added_tokens_decoder` supersedes the other two, which are older."""

    config: Json
    special_map: Json
    added: Json
    rules: int

    @cached_property
    def named(self) -> dict[str, str]:
        """By name, such as eos_token."""
        own, mapped = _named(self.config), _named(self.special_map)
        if self.rules == 1:
            return {name: token for one in (mapped, own) for name, token in _contents(one).items()}
        return _contents(mapped | own | self._in_force)

    @property
    def unnamed(self) -> list[Any]:
        """The special tokens that have no name."""
        lists = [self.config.get("extra_special_tokens") or self.config.get("additional_special_tokens")]
        if not self._supersedes:
            lists.append(self.special_map.get("extra_special_tokens"))
            if "extra_special_tokens" not in self.config and not any(lists):
                lists.append(self.special_map.get("additional_special_tokens"))
        return [token for tokens in lists if isinstance(tokens, list) for token in tokens]

    def load(self, content: bytes, name: object) -> tokenizers.Tokenizer:
        """The tokenizer.json that is called `name`, with the listed tokens."""
        try:
            backend = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ValueError(f"{name} is not a tokenizer: {error}") from None
        backend.no_padding()
        backend.no_truncation()
        if self.rules > 1:
            try:
                self._add_to(backend, name)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(f"A token is malformed in one of {', '.join(FILES)} beside {name}: {error}") from None
        return backend

    @property
    def _supersedes(self) -> bool:
        return "added_tokens_decoder" in self.config

    @property
    def _in_force(self) -> Json:
        """The named tokens that transformers sees."""
        own, mapped = _named(self.config), {} if self._supersedes else _named(self.special_map)
        return mapped | own | {role: mapped[role] for role in _ROLES if role in mapped}

    def _add_to(self, backend: tokenizers.Tokenizer, name: object) -> None:
        held, named = backend.get_added_tokens_decoder(), self._in_force
        roles = [named[role] for role in dict.fromkeys([*_ROLES, *named]) if content_of(named.get(role))]
        special = [_token(token, special=True) for token in (*roles, *self.unnamed)]
        if self._supersedes:
            listed = {int(index): _token(token) for index, token in self.config["added_tokens_decoder"].items()}
        else:
            marked = {token.content for token in special}
            listed = {index: _token(text, special=text in marked) for text, index in self.added.items()} | held
        new = {index: token for index, token in sorted(listed.items()) if repr(token) != repr(held.get(index))}
        for token in new.values():
            token.special = token.special or token.content in map(content_of, roles)
        known = {token.content for token in (*held.values(), *new.values())}
        backend.add_tokens([*new.values(), *(token for token in special if token.content not in known)])
        for index, token in new.items():
            if (given := backend.token_to_id(token.content)) != index:
                warn_once(
                    f"{token.content!r} is listed with the id {index} beside {name}, but gets {given}, as it does in "
                    "transformers. If the model knows it by the listed id, add it to that file."
                )
                break


def content_of(token: Any) -> str | None:
    """A token is given as its text, or as a mapping of that and its flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def added_tokens_decoder(backend: tokenizers.Tokenizer) -> dict[int, Json]:
    """That key of a tokenizer_config.json."""
    added = sorted(backend.get_added_tokens_decoder().items())
    return {index: {key: getattr(token, key) for key in ("content", *_FLAGS)} for index, token in added}


def _named(settings: Json) -> Json:
    extra = settings.get("extra_special_tokens")
    merged = settings | (extra if isinstance(extra, dict) else {})
    return {key: value for key, value in merged.items() if key.endswith("_token")}


def _contents(named: Json) -> dict[str, str]:
    return {name: text for name, token in named.items() if (text := content_of(token)) is not None}


def _token(given: Any, **flags: bool) -> tokenizers.AddedToken:
    values = given if isinstance(given, dict) else {"content": given}
    return tokenizers.AddedToken(values["content"], **{key: values[key] for key in _FLAGS if key in values} | flags)
