"""The machine that reads every format. Each character is looked at a fixed number of times."""

import re
from collections.abc import Callable

from . import strict_json
from .calls import Schemas, Syntax
from .markers import Markers
from .pieces import Content, Piece, Reasoning, ToolCall

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ROUTING = re.compile(r"<\|(start|channel)\|>\w*")


class _Prose:
    """Holds white space back until more words follow, since that around a call or a thought belongs to neither."""

    def __init__(self, kind: type[Content | Reasoning], out: list[Piece]):
        self._kind, self._out = kind, out
        self._spaces: list[str] = []
        self._at_boundary = False
        self.begun = False

    def write(self, text: str) -> None:
        if words := text.rstrip():
            whole = "".join(self._spaces) + words
            self._out.append(self._kind(whole.lstrip() if self._at_boundary and not self.begun else whole))
            self._spaces, self._at_boundary, self.begun = [], False, True
        self._spaces.append(text[len(words) :])

    def boundary(self) -> None:
        self._at_boundary = True

    def close(self) -> None:
        if not self._at_boundary and (spaces := "".join(self._spaces)):
            self._out.append(self._kind(spaces))
        self._spaces = []


class Parser:
    """Reads one reply. The state is the method that takes the next marker, or the next stretch of text."""

    def __init__(
        self, markers: Markers, syntax: Syntax, schemas: Schemas, thought: tuple[str, str] | None, prompt: str
    ):
        self._markers, self._syntax, self._schemas = markers, syntax, schemas
        self._think, self._unthink = thought or ("", "")  # No part is empty.
        self._out: list[Piece] = []
        self._content, self._reasoning = _Prose(Content, self._out), _Prose(Reasoning, self._out)
        self._reasoning.boundary()
        self._undecided = ""
        self._held: list[str] = []  # a call, or a header
        self._opener, self._scanned, self._in_value = "", 0, False
        self._state = self._first_state(prompt)

    def feed(self, text: str) -> list[Piece]:
        self._take(text, final=False)
        return self._drain()

    def finish(self) -> list[Piece]:
        self._take("", final=True)
        self._release()
        self._content.close()
        return self._drain()

    def _take(self, text: str, final: bool) -> None:
        parts, self._undecided = self._markers.split(self._undecided + text, final)
        for part in parts:
            self._state(part)

    def _drain(self) -> list[Piece]:
        pieces, self._out[:] = self._out[:], []
        return pieces

    def _first_state(self, prompt: str) -> Callable[[str], None]:
        return self._in_reasoning if self._think and prompt.rstrip().endswith(self._think) else self._in_content

    def _release(self) -> None:
        if self._state == self._in_call:
            self._close_call("")

    def _in_content(self, part: str) -> None:
        if part == self._think and not self._content.begun:  # Later, it is something that the reply speaks of.
            self._state = self._in_reasoning
        elif self._schemas and part == self._syntax.opener:
            self._open_call(part)
        elif self._schemas and self._syntax.bare and not self._content.begun and part.lstrip().startswith("{"):
            self._content.write(part[: part.index("{")])
            self._open_call("", part.lstrip())
        elif part not in self._markers.hidden:
            self._content.write(part)

    def _in_reasoning(self, part: str) -> None:
        self._content.boundary()
        if part == self._unthink:
            self._state = self._in_content
        elif part not in self._markers.hidden and (part != self._think or self._reasoning.begun):
            self._reasoning.write(part)

    def _open_call(self, opener: str, text: str = "") -> None:
        self._state, self._opener, self._held, self._scanned, self._in_value = self._in_call, opener, [text], 0, False

    def _in_call(self, part: str) -> None:
        if part not in self._markers or part in self._syntax.inner or self._is_in_value():
            self._held.append(part)
        elif part == self._syntax.closer:
            self._close_call(part)
        else:
            self._close_call("")
            self._state(part)

    def _is_in_value(self) -> bool:
        self._in_value = self._syntax.in_value("".join(self._held[self._scanned :]), self._in_value)
        self._scanned = len(self._held)
        return self._in_value

    def _close_call(self, closer: str) -> None:
        self._state, text, self._held = self._in_content, "".join(self._held), []
        try:
            calls, rest = self._calls(text)
        except ValueError:
            rest = self._opener + text + closer
        else:
            self._out += calls
            self._content.boundary()
        self._content.write(self._markers.visible(rest))

    def _calls(self, text: str) -> tuple[list[ToolCall], str]:
        found, rest = self._syntax.read(text, self._schemas)
        if not found or (self._syntax.closer and rest.strip()):
            raise ValueError("not a call")
        if not all(isinstance(name, str) and name in self._schemas and isinstance(own, dict) for name, own in found):
            raise ValueError("not a call of a tool that was offered")
        return [ToolCall(self._syntax.new_id(), name, strict_json.dumps(own)) for name, own in found], rest


class HarmonyParser(Parser):
    """A reply is several messages, and each one's header says whether it is reasoning, content or a call."""

    def _first_state(self, prompt: str) -> Callable[[str], None]:
        if "<|message|>" not in (header := prompt.rpartition("<|start|>")[2]):
            return self._in_header
        return self._in_reasoning if "<|channel|>analysis" in header else self._in_content

    def _release(self) -> None:
        if self._state == self._in_header:
            self._content.write(self._markers.visible(_ROUTING.sub("", "".join(self._held))))
            self._held = []
        super()._release()

    def _in_header(self, part: str) -> None:
        if part in ("<|end|>", "<|call|>", "<|return|>"):
            self._release()
        elif part != "<|message|>":
            self._held.append(part)
        else:
            header, self._held = "".join(self._held), []
            recipient = _RECIPIENT.search(header)
            is_call = recipient and recipient[1].startswith("functions.")
            is_thought = "<|channel|>analysis" in header and not is_call
            prose = self._reasoning if is_thought else self._content
            prose.write("\n\n" if prose.begun else "")
            self._content.boundary()
            self._state = self._in_reasoning if is_thought else self._in_content
            if recipient and not is_thought:
                self._open_call("", recipient[1] + " ")

    def _in_content(self, part: str) -> None:
        if not self._begins_header(part):
            super()._in_content(part)

    def _in_reasoning(self, part: str) -> None:
        if not self._begins_header(part):
            super()._in_reasoning(part)

    def _begins_header(self, part: str) -> bool:
        if begins := part in ("<|start|>", "<|channel|>"):
            self._state, self._held = self._in_header, [part]
        return begins
