"""A tokenizer as llama.cpp sees it: byte-level BPE with a splitting rule that it knows by name, or SentencePiece's."""

import json
import logging
import re
from collections.abc import Iterator

import gguf

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.factory.hub import Json

logger = logging.getLogger(__name__)

_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_word(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# The steps that split a text, and llama.cpp's name for them.
_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_by_word(""),): "qwen2",
    (_by_word("{1,3}"),): "dbrx",
    (_by_case("", ""),): "tekken",
    (_by_case("{1,3}", f"{_ENDINGS}?"),): "gpt-4o",
}
_SENTENCEPIECE_STEPS = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    {"type": "Split", "pattern": {"String": " "}},  # Gemma's, which finds no space after the step above.
    {"type": "Metaspace", "replacement": _SPACE, "split": False},
)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_STOP_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)


class Vocabulary:
    """Making one refuses a tokenizer that llama.cpp can't follow. `size` counts the rows of the model's embedding."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, described = tokenizer, json.loads(tokenizer.backend.to_str())
        self._model, self._added = described["model"], {token["id"]: token for token in described["added_tokens"]}
        self._steps = [*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"])]
        self._tokens = [tokenizer.backend.id_to_token(index) for index in range(size)]
        if self._model["type"] != "BPE":
            raise _refusal(f"is of the kind {self._model['type']}, not BPE")
        self._rule = None if self._model["byte_fallback"] else self._splitting_rule()
        for step in () if self._rule else self._steps:
            if not any(known.items() <= step.items() for known in _SENTENCEPIECE_STEPS):
                raise _refusal(f"has a {step['type']} step that llama.cpp's SentencePiece lacks")

    def _splitting_rule(self) -> str:
        def label(step: Json) -> str:
            if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            ):
                return step["pattern"].get("Regex", "another Split")
            plain = not step.get("add_prefix_space") and step.get("individual_digits", True)
            return step["type"] if plain else f"another {step['type']}"

        splits = (step for step in self._steps if step.get("use_regex", True) or step["add_prefix_space"])
        labels = tuple(label(step) for step in splits if step["type"] != "NFC")
        if labels not in _RULES or not any(step["type"] == "ByteLevel" for step in self._steps):
            raise _refusal(f"splits text by a rule that we know no name for in llama.cpp ({', '.join(labels) or None})")
        # The same rule, but a word that is a token is taken whole, whatever the merges say.
        return "llama-bpe" if _RULES[labels] == "dbrx" and self._model["ignore_merges"] else _RULES[labels]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self._rule else "llama")
        writer.add_tokenizer_pre(self._rule or "default")
        writer.add_token_list([self._text(index, token) for index, token in enumerate(self._tokens)])
        writer.add_token_types([self._type(index, token) for index, token in enumerate(self._tokens)])
        if self._rule:
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self._adds_a_space())
        self._describe_ends(writer)
        self._describe_stripping(writer)
        if self._tokenizer.has_template:
            default, for_tools = (self._tokenizer.template(tools).source for tools in (False, True))
            templates = [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]
            writer.add_chat_template(templates[: 1 + (for_tools != default)])

    def _text(self, index: int, token: str | None) -> str:
        if token is None:
            return f"[PAD{index}]"
        # llama.cpp looks for an added token in the text as it was typed.
        return token.replace(_SPACE, " ") if not self._rule and self._added.get(index, {}).get("normalized") else token

    def _type(self, index: int, token: str | None) -> gguf.TokenType:
        if token is None:
            return gguf.TokenType.UNUSED
        if index in self._added and not self._is_merged_spaces(self._added[index]):
            return gguf.TokenType.CONTROL if self._added[index]["special"] else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.BYTE if not self._rule and _BYTE.fullmatch(token) else gguf.TokenType.NORMAL

    def _is_merged_spaces(self, added: Json) -> bool:
        """Gemma lists its runs of spaces as added tokens, but merges make them. llama.cpp would print their marks."""
        is_plain = not (self._rule or added["special"] or added["normalized"])
        return is_plain and _SPACE in added["content"] and added["content"] in self._model["vocab"]

    def _scores(self) -> list[float]:
        """SentencePiece first joins the pair whose result scores highest, where BPE takes the earliest merge."""
        ranks: dict[str | None, int] = {}
        for left, right in self._model["merges"]:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in self._tokens]

    def _adds_a_space(self) -> bool:
        """llama.cpp adds it at the start and after each special token, or never. Some add it at the start alone."""
        schemes = {"always" if step["type"] == "Prepend" else step.get("prepend_scheme") for step in self._steps}
        return "always" in schemes or ("first" in schemes and not self._tokenizer.has_template)

    def _describe_ends(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, (before, after) = self._tokenizer, self._tokenizer.affixes
        for key, token in zip(_STOP_KEYS, tokenizer.stop_ids, strict=False):
            writer.add_uint32(key, token)
        if others := [self._tokens[token] for token in tokenizer.stop_ids[len(_STOP_KEYS) :]]:
            logger.warning("GGUF holds three stop tokens; give llama.cpp the others yourself: %s", others)
        for token in [*before, *tokenizer.bos, *tokenizer.eos][:1]:  # Unset, it would be an ordinary token.
            writer.add_bos_token_id(token)
        writer.add_pad_token_id(tokenizer.pad_id)
        if tokenizer.has_template:  # llama.cpp adds these to a chat too, where we have only what the template writes.
            starts = tuple(tokenizer.encode_prompt("a")[: len(before)]) == before
            before, after = before if starts else (), ()
        writer.add_add_bos_token(bool(before))
        writer.add_add_eos_token(bool(after))

    def _describe_stripping(self, writer: gguf.GGUFWriter) -> None:
        """No key says that a token swallows the spaces after it. llama.cpp has Phi-3's do so, by the model's name."""
        strips = any(token["rstrip"] or token["lstrip"] for token in self._added.values())
        like_phi3 = strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(self._tokens)
        writer.add_name("Fine-tuned Phi-3" if like_phi3 else "Fine-tuned model")
        if strips and not like_phi3:
            logger.warning("This tokenizer drops the spaces beside some special tokens, and llama.cpp keeps them.")


def _steps(stage: Json | None) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _refusal(cause: str) -> ValueError:
    return ValueError(f"This model can't be exported as GGUF: its tokenizer {cause}.")
