"""Tells a model's format from its chat template, or failing that from its tokens."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .calls import DEEPSEEK, HARMONY, HERMES, LLAMA, MISTRAL, XML, Syntax
from .machine import HarmonyParser, Parser
from .markers import Markers

if TYPE_CHECKING:
    from easydel.infra.base_module.text import Tokenizer

_PLAIN = Syntax(lambda text, schemas: ([], text))
# The first whose signs are all present wins.
_FORMATS: tuple[tuple[str, Syntax, tuple[str, ...]], ...] = (
    ("harmony", HARMONY, ("<|channel|>", "<|message|>")),
    ("deepseek", DEEPSEEK, (DEEPSEEK.opener,)),
    ("mistral", MISTRAL, (MISTRAL.opener,)),
    ("qwen_xml", XML, (XML.opener, "<function=")),
    ("hermes", HERMES, (HERMES.opener,)),
    ("llama3", LLAMA, (LLAMA.opener,)),
    ("llama3", LLAMA, ("<|start_header_id|>", '"parameters": ')),
)
_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class ReplyFormat:
    """From a chat template's source, and the tokenizer's added `tokens`, of which some are `special`."""

    def __init__(self, template: str = "", tokens: Collection[str] = (), special: Collection[str] = ()):
        places: tuple[Container[str], ...] = (template, {*tokens, *special})
        self.name, self._syntax = next(
            ((name, syntax) for at in places for name, syntax, signs in _FORMATS if all(s in at for s in signs)),
            ("plain", _PLAIN),
        )
        thoughts = () if self._syntax is HARMONY else _THOUGHTS
        self._thought = next((pair for at in places for pair in thoughts if pair[0] in at or pair[1] in at), None)
        # Whether the parser must see special tokens, so that a reply is sampled with skip_special_tokens=False.
        self.special_tokens = self._syntax is not _PLAIN or self._thought is not None
        tags = (self._syntax.opener, self._syntax.closer, *(self._thought or ()))
        self._markers = Markers(tags, {*special, *self._syntax.hidden} if self.special_tokens else ())

    def parser(self, prompt_text: str = "", tools: Sequence[Mapping[str, Any]] | None = None) -> Parser:
        """For one reply to `prompt_text`, which may have opened the reasoning. Only `tools` can be called."""
        functions = [tool.get("function", tool) for tool in tools or ()]
        schemas = {function["name"]: function.get("parameters") for function in functions}
        kind = HarmonyParser if self._syntax is HARMONY else Parser
        return kind(self._markers, self._syntax, schemas, self._thought, prompt_text)


def reply_format(tokenizer: "Tokenizer") -> ReplyFormat:
    added = tokenizer.backend.get_added_tokens_decoder().values()
    template = tokenizer.template(tools=True).source if tokenizer.has_template else ""
    return ReplyFormat(template, [one.content for one in added], [one.content for one in added if one.special])
