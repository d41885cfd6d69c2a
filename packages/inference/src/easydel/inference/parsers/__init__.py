"""Splits a reply, as it streams, into content, reasoning and tool calls. docs/tools.md lists the formats."""

from .formats import ReplyFormat, reply_format
from .machine import Parser
from .pieces import Content, Piece, Reasoning, ToolCall

__all__ = ["Content", "Parser", "Piece", "Reasoning", "ReplyFormat", "ToolCall", "reply_format"]
