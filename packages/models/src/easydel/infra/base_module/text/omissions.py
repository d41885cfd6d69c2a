"""Warns of whatever a chat holds that its template leaves out."""

from itertools import count
from typing import Any

from easydel.infra.etils.notices import warn_once

from .marks import Message, shown
from .rendering import REASONING, Renderer, Rendering

# The keys by which OpenAI, Axolotl, ms-swift, slime, torchtune and others say whether a turn is trained on.
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_TRAINED = (*_WEIGHTS, "train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask")
_MASKED = ("masked", "mask")
_NO = {"false", "no", "0", "0.0"}
_YES = {"true", "yes", "1", "1.0"}
_ACCOUNTED_FOR = {"role", "content", "tool_calls", "tool_call_id", *REASONING, *_TRAINED, *_MASKED}
_CURE = "Set model.chat_template to one that renders it, if the model should see it."


def is_untrained(message: Message) -> bool:
    return any(
        str(message[key]).strip().lower() in values
        for keys, values in ((_TRAINED, _NO), (_MASKED, _YES))
        for key in keys
        if key in message
    )


class Omissions:
    """Each check costs a rendering, so it is made only for the first chat of each form."""

    def __init__(self, renderer: Renderer):
        self._renderer = renderer
        self._seen: set[int] = set()

    def _is_new(self, *form: Any) -> bool:
        if len(self._seen) > 2**16:
            self._seen.clear()
        is_new = hash(form) not in self._seen
        self._seen.add(hash(form))
        return is_new

    def warn(self, made: Rendering, tools: Any, prompt: bool) -> None:
        messages, text = made.messages, made.text
        if made.lost_calls:
            warn_once(f"The chat template leaves tool calls out. {_CURE}")
        if tools and self._is_new("tools") and self._renderer.attempt(messages, None, prompt) == text:
            warn_once(f"The chat template leaves out the list of 'tools'. {_CURE}")
        for message in messages:
            if len(message) > 2:
                self._warn_of_keys(message, made, tools, prompt)
        if self._is_new(*((m["role"], *m, not m.get("content"), "</" in str(m.get("content"))) for m in messages)):
            self._warn_of_words(messages, tools, prompt)

    def _warn_of_keys(self, message: Message, made: Rendering, tools: Any, prompt: bool) -> None:
        role = message["role"]
        for key, value in message.items():
            if key in _TRAINED or key in _MASKED:
                if str(value).strip().lower() not in _NO | _YES:
                    warn_once(f"A message's {key!r} is neither 0 nor 1, and is ignored: a reply counts whole or not.")
                elif role != "assistant" and key not in _WEIGHTS and not is_untrained(message):
                    warn_once(f"{key!r} of a {role} message is ignored: only the assistant's replies are trained on.")
            elif key in _ACCOUNTED_FOR or (role, key) == ("tool", "name") or value in ("", [], {}):
                continue
            elif self._is_new(role, key):
                chat = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in made.messages]
                if self._renderer.attempt(chat, tools, prompt) == made.text:
                    warn_once(f"The chat template leaves out {str(key)[:40]!r} of {role} messages. {_CURE}")

    def _warn_of_words(self, messages: list[Message], tools: Any, prompt: bool) -> None:
        numbers, marked, ranges = count(), [], []
        for message in messages:
            first = next(numbers) + 1
            marked.append(self._renderer.with_word_marks(message, numbers))
            ranges.append(range(first, next(numbers)))
        if not (text := self._renderer.attempt(marked, tools, prompt)):
            return
        seen = shown(text)
        last = max((n for n, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        for index, (message, own) in enumerate(zip(messages, ranges, strict=True)):
            if not (lost := [number for number in own if number not in seen]):
                continue
            is_field = bool(str(message.get(REASONING[0], "")).strip()) and lost == [own[0]]
            if message["role"] != "assistant" or not (is_field or len(lost) < len(own)):
                warn_once(f"The chat template leaves out the 'content' of some {message['role']} messages. {_CURE}")
            elif index == last and not prompt:
                what = "'reasoning_content', 'thinking' or 'reasoning'" if is_field else "'content'"
                warn_once(f"The chat template leaves out the {what} of a last reply. {_CURE}")
            elif not prompt:
                warn_once(
                    "The chat template leaves out the reasoning of earlier replies (in 'reasoning_content', 'thinking' "
                    "or 'content'). To train on it, give each reply a row that ends with it."
                )
