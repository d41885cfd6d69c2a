"""What a parser gives. These are not tuples, so that content never equals reasoning of the same words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


Piece = Content | Reasoning | ToolCall
