"""Text to tokenize, with its targets marked: from a chat, or from a prompt and its completion."""

from collections.abc import Sequence
from typing import NamedTuple

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.base_module.text.template import Span
from easydel.trainers.data.chat.conversations import Chat
from easydel.trainers.data.sources.columns import as_text


class Passage(NamedTuple):
    """Text to tokenize, with ids to put around it. The tokens that touch `spans` are targets; with None, all are."""

    text: str
    spans: Sequence[Span] | None = ()
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # targets, if anything is


def text_passage(tokenizer: Tokenizer, text: str) -> Passage:
    return Passage(text, (), *tokenizer.affixes)


def completion_passage(tokenizer: Tokenizer, prompt: str, completion: str) -> Passage:
    span = len(prompt), len(prompt) + len(completion)
    return Passage(prompt + completion, [span], tokenizer.affixes[0], tokenizer.eos)


def chat_passage(tokenizer: Tokenizer, chat: Chat, replies_only: bool = True) -> Passage:
    if not tokenizer.has_template and chat.joint is not None and len(chat.messages) == chat.context + 1:
        prompt = joined(chat._replace(messages=chat.messages[:-1])) + chat.joint
        passage = completion_passage(tokenizer, prompt, as_text(chat.messages[-1]["content"], "completion"))
        return passage if replies_only else passage._replace(spans=None)
    template = tokenizer.template(chat.tools)
    if replies_only:
        return Passage(*template.render_replies(chat.messages, chat.tools, chat.context))
    return Passage(template.render(chat.messages, chat.tools), None)


def as_text_chat(chat: Chat) -> Chat:
    for message in chat.messages:
        if isinstance(message["content"], list):
            as_text(message["content"], "content")  # Raises for the image that made it a list.
    return chat


def joined(chat: Chat) -> str:
    """A chat for a model with no template."""
    return (chat.joint or "\n").join(message["content"] for message in chat.messages)
