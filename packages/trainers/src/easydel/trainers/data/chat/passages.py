"""Text to tokenize, with its targets marked: from a chat, or from a prompt and its completion."""

from collections.abc import Sequence
from typing import NamedTuple

from easydel.infra.base_module.text import ChatTemplate, Tokenizer
from easydel.infra.base_module.text.template import Span, is_untrained
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.conversations import Chat
from easydel.trainers.data.chat.messages import check_messages
from easydel.trainers.data.sources.columns import as_text, describe, is_blank, listed, structured, without_nulls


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


def template_for(tokenizer: Tokenizer, chat: Chat) -> ChatTemplate:
    """The template with the row's own variables. Refuses a chat that holds what it can't be given."""
    template = tokenizer.template(chat.tools)
    if tokenizer.rules == 1:
        return template
    check_messages(chat.messages)
    kwargs = None if is_blank(chat.kwargs) else structured(chat.kwargs, "chat_template_kwargs")
    if kwargs and not isinstance(kwargs, dict):
        raise ValueError(f"'chat_template_kwargs' must be an object, not {describe(kwargs)}")
    return template.with_kwargs(without_nulls(kwargs))


def _is_bare(tokenizer: Tokenizer, chat: Chat) -> bool:
    """Whether the chat's words are simply joined, for a model with no template."""
    if tokenizer.has_template or chat.joint is None:
        return False
    if tokenizer.rules > 1:
        check_messages(chat.messages)
        if any("tool_calls" in message for message in chat.messages):
            return False
    keys = {key for message in chat.messages for key in message if key != "weight"} - {"role", "content"}
    keys |= {
        name for name, value in (("tools", chat.tools), ("chat_template_kwargs", chat.kwargs)) if not is_blank(value)
    }
    for key in keys:
        warn_once(f"The model has no chat template, so {listed([key])} is not shown to it; set model.chat_template.")
    return True


def chat_passage(tokenizer: Tokenizer, chat: Chat, replies_only: bool = True) -> Passage:
    if len(chat.messages) == chat.context + 1 and _is_bare(tokenizer, chat):
        prompt = joined(chat._replace(messages=chat.messages[:-1])) + (chat.joint or "")
        passage = completion_passage(tokenizer, prompt, as_text(chat.messages[-1]["content"], "completion"))
        if replies_only and tokenizer.rules > 1 and is_untrained(chat.messages[-1]):
            return passage._replace(spans=())
        return passage if replies_only else passage._replace(spans=None)
    template = template_for(tokenizer, chat)
    if replies_only:
        return Passage(*template.render_replies(chat.messages, chat.tools, chat.context))
    if any(len(message) > 2 and message["role"] == "assistant" and is_untrained(message) for message in chat.messages):
        warn_once("With trainer.assistant_only_loss: false, replies that are marked as untrained are trained on too.")
    return Passage(template.render_whole(chat.messages, chat.tools), None)


def prompt_passage(tokenizer: Tokenizer, chat: Chat) -> Passage:
    """The text after which the model should reply."""
    if _is_bare(tokenizer, chat):
        return Passage(joined(chat) + (chat.joint or ""), before=tokenizer.affixes[0])
    return Passage(template_for(tokenizer, chat).render_prompt(chat.messages, chat.tools))


def as_text_chat(chat: Chat) -> Chat:
    for message in chat.messages:
        if isinstance(message["content"], list):
            as_text(message["content"], "content")  # Raises for the image that made it a list.
    return chat


def joined(chat: Chat) -> str:
    """A chat for a model with no template."""
    if any(message["content"] is None for message in chat.messages):
        raise ValueError("a message is only a tool call, which can't be written out without a chat template")
    return (chat.joint or "\n").join(message["content"] for message in chat.messages)
