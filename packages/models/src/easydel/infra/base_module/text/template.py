"""A model's chat template: chats as text, and the places of the replies that are trained on."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from easydel.infra.etils.notices import warn_once

from . import sandbox
from .marks import Message, shared_length
from .omissions import Omissions, is_untrained
from .rendering import Probe, Renderer, Rendering, as_parts, calls_of, text_of
from .replies import Replies, Span

__all__ = ["RULES", "ChatTemplate", "Message", "Span", "TemplateOptions", "as_parts", "is_untrained", "shared_length"]

RULES = 3
"""The newest edition of the rules by which rows become ids. A run keeps the edition that it began with."""

_TWO_THOUGHTS = re.compile(r"</think>\s*<think>")


class TemplateOptions(NamedTuple):
    kwargs: Mapping[str, Any] = {}
    date: str | None = None  # as YYYY-MM-DD; None is today
    rules: int = RULES


class ChatTemplate:
    """`variables` are the tokenizer's named tokens, `added` its indivisible ones and `stops` those that end a reply."""

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        added: Collection[str],
        stops: Collection[str],
        options: TemplateOptions | None = None,
    ):
        self.source, self.options = source, options or TemplateOptions()
        self._tokens = variables, added, stops
        sandbox.run(source, [None])
        for name in self.options.kwargs:
            if name in ("messages", "add_generation_prompt"):
                raise ValueError(f"chat_template_kwargs may not set {name!r}")
            if not re.search(rf"\b{re.escape(name)}\b", source):
                warn_once(f"chat_template_kwargs has {name[:40]!r}, which the chat template doesn't read.")
        self._renderer = Renderer(source, {**variables, **self.options.kwargs}, self.options.date, self.options.rules)
        self._replies, self._omissions = Replies(self._renderer, added, stops), Omissions(self._renderer)

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "ChatTemplate":
        """This template with more variables, which win over those of `options.kwargs`."""
        return _variant(self, json.dumps(kwargs, default=str)) if kwargs else self

    @property
    def uses_date(self) -> bool:
        """Whether the text may depend on `options.date`."""
        return "strftime_now" in self.source

    @property
    def end_of_turn(self) -> str:
        frame = self._replies.frame
        return frame.handovers.get("user", frame.closer) if frame else ""

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """The chat as text; with `prompt`, followed by the opening of the assistant's turn."""
        return self._renderer.adapt(messages, tools, prompt).text

    def render_prompt(self, messages: list[Message], tools: Any = None) -> str:
        """A prompt from the user's data, with a warning of whatever the template leaves out."""
        made = self._renderer.adapt(messages, tools, prompt=True)
        self._omissions.warn(made, tools, True)
        return made.text

    def render_whole(self, messages: list[Message], tools: Any = None) -> str:
        """The chat as it is trained on: its last reply keeps its reasoning, and has an end."""
        made = self._for_training(messages, tools, [n for n, m in enumerate(messages) if m["role"] == "assistant"])
        return made.text + self._replies.missing_end(made.messages, made.text)

    def render_replies(self, messages: list[Message], tools: Any = None, context: int = 0) -> tuple[str, list[Span]]:
        """The text of `render_whole`, and where each reply after the first `context` messages lies, with its end.

        Replies that are marked as untrained, such as by `"weight": 0`, are left out too.
        """
        wanted = [n for n, m in enumerate(messages) if m["role"] == "assistant" and n >= context and self._trains(m)]
        made = self._for_training(messages, tools, wanted, self._replies.probe)
        text, spans = made.text, self._replies.find(made, tools, wanted)
        if self.options.rules > 1 and len(spans) == len(wanted):
            for turn, (start, end) in zip(wanted, spans, strict=True):
                self._check_target(made.messages[turn], text[start:end])
        text += (closing := self._replies.missing_end(made.messages, text))
        if closing and spans and wanted[-1] == len(messages) - 1:
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _trains(self, reply: Message) -> bool:
        return reply.get("weight") != 0 if self.options.rules == 1 else len(reply) == 2 or not is_untrained(reply)

    def _for_training(
        self, messages: list[Message], tools: Any, wanted: list[int], probe: Callable[..., Probe] | None = None
    ) -> Rendering:
        made = self._renderer.adapt(
            messages, tools, whole=max(wanted, default=None), closer=self.end_of_turn, probe=probe
        )
        if lost := [turn for turn in wanted if turn in made.lost_calls]:
            names = ", ".join(repr(str(call.get("name"))[:40]) for call in calls_of([messages[lost[0]]]))
            raise ValueError(
                f"the chat template leaves out a tool call ({names}); set model.chat_template to one that renders it"
            )
        self._omissions.warn(made, tools, False)
        return made

    def _check_target(self, reply: Message, target: str) -> None:
        frame = self._replies.frame
        if "<think>" in target and _TWO_THOUGHTS.search(target):
            warn_once(
                "The chat template writes an empty block of reasoning before the one in a reply's 'content'. "
                "Move the reasoning to the message's 'reasoning_content'."
            )
        if (frame.ending.sub("", target) if frame else target).strip():
            return
        if (own := text_of(reply).strip()) and own not in target and "</think>" not in own:
            raise ValueError("the chat template leaves out a reply's words; set model.chat_template to another one")
        warn_once('Some replies are empty, which teaches the model to say nothing. Mark them with "weight": 0.')


@lru_cache(maxsize=64)
def _variant(template: ChatTemplate, kwargs: str) -> ChatTemplate:
    """Kept, since variables may change the frame of a turn, and learning that takes several renderings."""
    options = template.options._replace(kwargs={**template.options.kwargs, **json.loads(kwargs)})
    return ChatTemplate(template.source, *template._tokens, options)
