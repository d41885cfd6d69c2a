"""Finds the conversation in a row: a whole chat, a prompt that awaits its reply, or a pair."""

from typing import Any, NamedTuple

from easydel.infra.base_module.text.template import Message, shared_length
from easydel.trainers.data.chat.messages import holds_messages, messages_of
from easydel.trainers.data.sources.columns import (
    CHAT,
    PROMPT,
    REPLY,
    SIDES,
    TEXT,
    Columns,
    as_text,
    filled,
    find,
    is_blank,
    objects,
    structured,
)

# The columns that follow a prompt's own text, where they aren't just `input` and `context`.
_DETAILS = {"prompt": ("input",), "instruction": ("input", "context", "question")}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # how many of the first messages are only a prompt, whoever wrote them
    joint: str | None = None  # what joins the messages where there is no chat template; None if nothing can
    kwargs: Any = None  # the row's chat_template_kwargs, as it has them


def _turns(value: Any, name: str, role: str) -> list[Message]:
    """A column that is either one speaker's words or a list of messages."""
    if holds_messages(value):
        return messages_of(value, name)
    return [{"role": role, "content": as_text(value, name)}]


def _chat(row: Columns, messages: list[Message], joint: str | None = None) -> Chat:
    """Add the row's system prompt, tools and variables for the template."""
    system = row.get("system") or row.get("system_prompt")
    if not is_blank(system) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    tools = None if is_blank(row.get("tools")) else objects(row["tools"], "tools")
    if tools and "conversations" in row:  # ShareGPT lists bare functions.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Chat(messages, tools or None, 0, joint, row.get("chat_template_kwargs"))


def prompt_of(row: Columns) -> Chat | None:
    """The prompt column as a chat that awaits a reply."""
    if not (name := find(row, PROMPT)):
        return None
    messages = _turns(filled(row, name), name, "user")
    if holds_messages(row[name]):
        return _chat(row, messages)
    for detail in _DETAILS.get(name, ("input", "context")):
        if detail != name and not is_blank(row.get(detail)):
            text = as_text(row[detail], detail)
            if name != "prompt" or text not in messages[0]["content"]:  # A prompt may be built from the other columns.
                messages[0]["content"] += "\n\n" + text
    history = [] if is_blank(row.get("history")) else structured(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must be a list of [prompt, reply] pairs")
    earlier = [
        {"role": role, "content": as_text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    # A completion continues its prompt; an answer starts a new line.
    return _chat(row, earlier + messages, "" if name == "prompt" else "\n")


def _answered(prompt: Chat, reply: list[Message]) -> Chat:
    return prompt._replace(messages=prompt.messages + reply, context=len(prompt.messages))


def chat_of(row: Columns) -> Chat | None:
    """A whole conversation: a column of messages, or a prompt with its reply."""
    name = find(row, CHAT)
    if name and not is_blank(row[name]):
        chat, reply = _chat(row, messages_of(row[name], name)), find(row, ("completion", "response"))
        if reply and not is_blank(row[reply]) and chat.messages[-1]["role"] != "assistant":
            return _answered(chat, _turns(row[reply], reply, "assistant"))
        return chat
    reply, text = find(row, REPLY), find(row, TEXT)
    # A table that mixes shapes leaves the other shapes' columns empty.
    if text and not is_blank(row[text]) and all(is_blank(row.get(column)) for column in (*PROMPT, *REPLY)):
        return None
    if reply and (prompt := prompt_of(row)):
        return _answered(prompt, _turns(filled(row, reply), reply, "assistant"))
    if name:
        raise ValueError(f"{name!r} is empty")
    return None


def pair_of(row: Columns) -> tuple[Chat, Chat] | None:
    """The chosen and the rejected conversation, which share their first `context` messages."""
    if "chosen" not in row or "rejected" not in row:
        return None
    chosen, rejected = (_turns(row[name], name, "assistant") for name in SIDES)
    prompt: Chat | None
    if chosen[0]["role"] != "assistant":  # Each side repeats the prompt.
        shared = shared_length(chosen[:-1], rejected[:-1])
        if not shared:
            raise ValueError("'chosen' and 'rejected' must begin with the same prompt")
        prompt, chosen, rejected = _chat(row, chosen[:shared]), chosen[shared:], rejected[shared:]
    elif (name := find(row, CHAT)) and not is_blank(row[name]):
        prompt = _chat(row, messages_of(row[name], name))
    else:
        prompt = prompt_of(row)
    return (_answered(prompt, chosen), _answered(prompt, rejected)) if prompt else None


def bare_pair_of(row: Columns) -> tuple[str, str, str] | None:
    """Two whole texts with no prompt column, as (the words they begin with, the rest of each)."""
    if "chosen" not in row or "rejected" not in row or holds_messages(row["chosen"]):
        return None
    chosen, rejected = (as_text(filled(row, name), name) for name in SIDES)
    shared = chosen[: shared_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n") + 1, 0)
    return shared[:cut], chosen[cut:], rejected[cut:]
