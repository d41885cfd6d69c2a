"""Finds the assistant's replies in a rendered chat."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from .marks import MARK, OPEN, Message, positions, shared_length, with_marks
from .rendering import Probe, Renderer, Rendering, calls_of

Span = tuple[int, int]

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_TAG = re.compile(r"<[^<>\s]+>")
_WORD = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)
_LONGEST_FRAME = 2**16  # Patterns are made of it here, outside the sandbox's limits.
_NOT_FOUND = (
    "the assistant's replies can't be found in the chat template's output; put {% generation %} and "
    "{% endgeneration %} around them in model.chat_template, or set trainer.assistant_only_loss: false"
)


class Frame(NamedTuple):
    """What a template writes around a reply, learnt from one sample chat."""

    lead: str  # from the end of a user's words to the start of the reply
    header: str  # the part of `lead` that opens the assistant's turn
    prefill: str  # the rest of `lead`, which starts the reply for the model: <think>
    reach: int  # how far before a reply's words its header may start
    closer: str  # ends the last turn; may be empty
    handovers: dict[str, str]  # with no closer, the token that follows a reply, by next speaker: GLM's <|user|>
    ending: re.Pattern[str]  # group 1 matches any end of a turn


class Replies:
    """`added` are the tokenizer's indivisible tokens, and `stops` those that end a reply."""

    def __init__(self, renderer: Renderer, added: Collection[str], stops: Collection[str]):
        self._renderer, self._run, self._added, self._stops = renderer, renderer.run, added, stops
        self._edition_1 = renderer.rules == 1
        self._tagged = _GENERATION_TAG.search(renderer.source) is not None

    def probe(self, messages: list[Message]) -> Probe:
        """What `find` would render first."""
        return (messages, True) if self._tagged else (_others_marked(messages), False)

    def find(self, made: Rendering, tools: Any, wanted: list[int]) -> list[Span]:
        """Where the replies numbered `wanted` lie, each with its end of turn."""
        messages, text = made.messages, made.text
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._tagged_replies(made.probed or self._run(messages, tools, tags=True), text) if self._tagged else []
        if spans and len(wanted) == len(turns):
            return spans
        if not spans or len(spans) != len(turns):
            spans = self._inferred_replies(messages, tools, text, turns, None if self._tagged else made.probed)
        return list(map(dict(zip(turns, spans, strict=True)).__getitem__, wanted))

    @cached_property
    def frame(self) -> Frame | None:
        chat = [{"role": role, "content": OPEN.format(0)} for role in ("user", "assistant") * 2]
        glue = re.split(OPEN.format(0), self._renderer.attempt(chat), flags=re.IGNORECASE)
        if len(glue) < 5:
            return None
        try:
            bare, prompt = (self._run(chat[:1], prompt=flag).rpartition(OPEN.format(0))[2] for flag in (False, True))
        except ValueError:
            return None
        lead = glue[-4] if prompt == bare else prompt
        header = lead[_agreement(lead, bare, 0) :]
        header = header[: _agreement(header, glue[-4], len(lead) - len(header))]

        middle, last = glue[-3].strip(), glue[-1].strip()
        closer, inner = self._token_at(last), self._token_at(middle)
        tags = [tag[0] for text in (last, middle) if (tag := _TAG.match(text))]
        if not closer and len(set(tags)) == 2 and not self._edition_1:
            closer, inner = tags  # The tokenizer lacks them, and what they share is no end: "<|" in gpt-oss.
        closer = closer or last[: shared_length(middle, last)].strip()
        if max(len(closer), len(lead)) > _LONGEST_FRAME:
            return None
        second = last.removeprefix(closer)
        if not self._edition_1 and closer not in self._stops and middle.startswith(last) and second in self._added:
            closer = inner = second  # The first token only ends a part of the turn, as Cohere's <|END_RESPONSE|> does.
        handovers = {"user": inner} if inner and not closer and not self._edition_1 else {}
        for role in ("tool", "system", "assistant") if handovers else ():
            parts = self._renderer.attempt([*chat[:2], {"role": role, "content": "a"}]).split(OPEN.format(0))
            handovers[role] = self._token_at(parts[-1].lstrip()) if len(parts) == 3 else ""
        endings = {closer, closer and inner, *handovers.values(), *self._stops} - {""}
        either = "|".join(map(re.escape, sorted(endings, key=lambda end: (-len(end), end)))) or "(?!)"
        first = rf"(?:{either})+" if self._edition_1 else rf"({either})\2*"
        ending = re.compile(rf"({first})(?:\s*(?:{either}))*")
        prefill, reach = lead.rpartition(header)[2] if header else "", max(map(len, (lead, glue[-4], glue[-2])))
        return Frame(lead, header, prefill, reach, closer, handovers, ending)

    def missing_end(self, messages: list[Message], text: str) -> str:
        """The token that should end the chat, if the template leaves the last reply open for the next speaker."""
        frame = self.frame
        if self._edition_1 or not frame or frame.closer or not messages or messages[-1]["role"] != "assistant":
            return ""
        end = frame.handovers.get("tool" if calls_of(messages[-1:]) else "user") or frame.handovers.get("user")
        end = end or self._renderer.variables.get("eos_token", "")
        return "" if text.rstrip().endswith((end, *self._stops)) else end

    def _token_at(self, text: str) -> str:
        return max(filter(text.startswith, self._added), key=len, default="")

    def _tagged_replies(self, marked: str, text: str) -> list[Span]:
        """Trust the template's own tags, though authors differ on whether the turn's frame goes inside them."""
        edges = [position for _, _, position in positions(marked, text)]
        spans = list(zip(edges[::2], edges[1::2], strict=False))
        if not (frame := self.frame):
            return spans
        if not self._edition_1:
            spans = _joined(spans, text, frame.ending)
        for index, (start, end) in enumerate(spans):
            if not self._edition_1:
                start = _tagged_start(frame, text, start)
            elif text.startswith(frame.header, start):
                start += len(frame.header)
            ending = _last(frame.ending, text, start, end)
            if self._edition_1 or not ending or text[ending.end() : end].strip():
                ending = frame.ending.match(text, end) or ending
            if ending and not text[ending.end() : end].strip():
                end = ending.end(1)
            spans[index] = start, end
        return spans

    def _inferred_replies(
        self, messages: list[Message], tools: Any, text: str, turns: list[int], probed: str | None
    ) -> list[Span]:
        """Replies are what lies between the other speakers' words, less the template's frame.

        One more rendering, with those words marked, locates them all. Comparing renderings of ever longer prefixes
        would take quadratic time, and fail on templates that rewrite earlier turns.
        """
        if not (frame := self.frame):
            raise ValueError(_NOT_FOUND)
        marked = _others_marked(messages)
        found = positions(probed or self._renderer.attempt(marked, tools), text)
        opens = {index: position for index, edge, position in reversed(found) if edge == "open"}
        shuts = {index: position for index, edge, position in found if edge == "shut"}
        opens[len(messages)] = len(text)
        leads = {} if tools else {"user": frame.lead}
        # Gemma 4 writes the words that go with a call after its result, where they would pass for a part of the frame.
        asked = marked if self._edition_1 else [m | {"content": ""} if m.get("tool_calls") else m for m in marked]

        spans: list[Span] = []
        end = 0
        for turn in turns:
            speaker, start = messages[turn - 1]["role"] if turn else "assistant", None
            if speaker == "assistant":
                if (header := text.find(frame.header, end)) >= 0:
                    start = header + len(frame.header)
                if not self._edition_1 and not (turn and frame.header and 0 <= header - end <= frame.reach):
                    start = None
            elif turn - 1 in shuts and (self._edition_1 or (speaker != "system" and shuts[turn - 1] >= end)):
                place = _past_space(text, shuts[turn - 1])
                # What follows a tool's words may hold the id of its call.
                known = leads.get(speaker, "").lstrip()
                known = known.removesuffix(frame.prefill)
                is_stale = speaker != "user" and not text.startswith(known, place)
                if speaker not in leads or (is_stale and not self._edition_1):
                    leads[speaker] = MARK.split(self._run(asked[:turn], tools, prompt=True))[-1]
                start = place if leads[speaker].strip() else shuts[turn - 1]
                start += _agreement(leads[speaker].lstrip(), text, start)
                if frame.header[:1] == "<" and text.startswith(frame.header, start) and not self._edition_1:
                    start += len(frame.header)
            else:
                with suppress(ValueError):
                    start = _prefix_length(self._run(messages[:turn], tools, prompt=True), text)
            if start is None:
                start = self._start_by_substitution(frame, messages, tools, text, turn, spans[-1][0] if spans else 0)
            if start < end and not self._edition_1:  # Two replies share a turn.
                spans[-1] = spans[-1][0], start
            end = self._end(frame, messages[: turn + 1], tools, text, start, opens.get(turn + 1))
            spans.append((start, max(start, end)))
        return spans

    def _start_by_substitution(
        self, frame: Frame, messages: list[Message], tools: Any, text: str, turn: int, after: int
    ) -> int:
        """For a reply that no prompt leads up to, such as a greeting: other words in its place show where it is."""
        chat = [*messages[:turn], {"role": "assistant", "content": OPEN.format(0)}, *messages[turn + 1 :]]
        before, mark, _ = self._renderer.attempt(chat, tools).partition(OPEN.format(0))
        floor = max(len(before) - frame.reach, 0)
        if self._edition_1 or not mark or not text.startswith(before[:floor]):
            raise ValueError(_NOT_FOUND)
        place = floor + shared_length(before[floor:], text[floor : len(before)])
        if not frame.header.strip() or (header := text.rfind(frame.header, max(floor, after), place)) < 0:
            return place
        return header + _agreement(frame.header + frame.prefill, text, header)

    def _end(self, frame: Frame, messages: list[Message], tools: Any, text: str, start: int, limit: int | None) -> int:
        """Where the last of `messages` ends. `limit` is where the next speaker's words start, if that is known."""
        if not self._edition_1 and (limit is None or limit < start):  # The second: a system turn that has moved.
            # A turn may hold several end tokens, as after gpt-oss's reasoning. The chat up to it shows its last.
            prefix, limit = self._renderer.attempt(messages, tools), None
            own = _last(frame.ending, prefix, start, len(prefix)) if frame.closer else None
            if own and text.startswith(prefix[: own.start()]) and (ending := frame.ending.match(text, own.start())):
                return ending.end(1)
        ending = frame.ending.search(text, start) if limit is None else _last(frame.ending, text, start, limit)
        if ending and (limit is not None or frame.closer or frame.handovers):
            return ending.end(1)
        prefix = self._run(messages, tools).rstrip()
        if not self._edition_1 and not text.startswith(prefix):  # Gemma 4 ends a call with <|tool_response>.
            token = max(filter(prefix.endswith, self._added), key=len, default="")
            if token and (place := text.find(token, start, limit)) >= 0:
                return place + len(token)
            if limit and not frame.closer and (header := _last(_TAG, text, start, limit)):
                return header.start()  # The next speaker's, which this tokenizer has no token for.
        return _prefix_length(prefix, text)


def _others_marked(messages: list[Message]) -> list[Message]:
    return [
        message if message["role"] == "assistant" or (message["role"], n) == ("system", 0) else with_marks(message, n)
        for n, message in enumerate(messages)
    ]


def _joined(spans: list[Span], text: str, ending: re.Pattern[str]) -> list[Span]:
    """Some templates tag a reply in pieces, and some pieces are empty."""
    joined: list[Span] = []
    for start, end in spans:
        if not (piece := text[start:end].strip()):
            continue
        goes_on = joined and not text[joined[-1][1] : start].strip()
        if goes_on and (ending.fullmatch(piece) or not ending.search(text, *joined[-1])):
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _tagged_start(frame: Frame, text: str, start: int) -> int:
    """Where the model takes over from the prompt."""
    if text.startswith(frame.header, start) or frame.header[0] == "<":
        start += _agreement(frame.header, text, start)
    if text.endswith(frame.header, 0, start):
        return start + (len(frame.prefill) if text.startswith(frame.prefill, start) else 0)
    # Where prompts turn thinking off, the tags start after the block of reasoning, even if it isn't empty.
    opening, closing, _ = frame.header.partition("</think>")
    opening, _, gap = opening.partition("<think>")
    if closing and (block := text.rfind(opening + "<think>", 0, start)) >= 0:
        thought = text[block + len(opening) : start].rstrip()
        if thought.endswith(closing) and not frame.ending.search(thought):
            return block + _agreement(opening + "<think>" + gap[:1] if gap else opening, text, block)
    return start


def _agreement(lead: str, text: str, position: int) -> int:
    """How far `text` goes on from `position` as `lead` does, in whole words and tags."""
    if text.startswith(lead, position):
        return len(lead)
    end = position
    for word in _WORD.findall(lead):
        if not text.startswith(word, end):
            break
        end += len(word)
    return end - position


def _past_space(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position


def _last(pattern: re.Pattern[str], text: str, start: int, end: int) -> re.Match[str] | None:
    return max(pattern.finditer(text, start, end), key=re.Match.start, default=None)


def _prefix_length(prefix: str, text: str) -> int:
    if not text.startswith(prefix):
        raise ValueError(_NOT_FOUND)
    return len(prefix)
