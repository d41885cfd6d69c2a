"""Rows as prompts for the engine. An example's `extra` has the `prompt` as people read it, and any `reference`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from easydel.inference.images import decode_image
from easydel.inference.prompts import Prompts as ChatPrompts
from easydel.infra.base_module.text.template import Message, as_parts
from easydel.infra.elarge_model.schema import EvalSettings
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.conversations import Chat, chat_of, pair_of, prompt_of
from easydel.trainers.data.chat.messages import holds_messages, messages_of
from easydel.trainers.data.chat.passages import as_text_chat, joined, prompt_passage, text_passage
from easydel.trainers.data.kinds.base import Draft, Example, Kind, ids_of
from easydel.trainers.data.kinds.inputs import filled_text
from easydel.trainers.data.kinds.media import read_media
from easydel.trainers.data.kinds.tasks import SOURCES, Seq2Seq
from easydel.trainers.data.kinds.text import Tokens
from easydel.trainers.data.kinds.usage import holds
from easydel.trainers.data.kinds.vision_chat import listed_images, with_image_parts
from easydel.trainers.data.sources.columns import (
    CHAT,
    IMAGE,
    REPLY,
    TEXT,
    Columns,
    as_text,
    find,
    is_blank,
    lacking,
    listed,
    structured,
    without_nulls,
)
from easydel.trainers.data.sources.readers import Row


class Question(Kind):
    """The input of a model that writes text. Its reply may be missing, unless `referenced`."""

    keeps_columns = True
    referenced = False
    field_is_prompt = False  # whether content_field names only the prompt, as it does under GRPO
    options: EvalSettings

    def finish(self, example: Example) -> Example:
        """With its ids, and the engine's other `inputs`. Those are large, so they are made for one row at a time."""
        return example

    def _asking(self, draft: Draft, columns: Columns, prompt: str, reference: str | None) -> Draft:
        if self.referenced and is_blank(reference):
            raise lacking(columns, f"a metric needs the right reply: a chat's last message, or one of {listed(REPLY)}")
        example = draft.example._replace(extra={**draft.example.extra, "prompt": prompt, "reference": reference})
        return replace(draft, example=example, used=(), searched=())

    def _chat(self, columns: Columns) -> tuple[Chat | None, str | None]:
        """The chat up to its reply, and that reply."""
        reference = _text_of(columns, REPLY)
        name, pair = find(columns, CHAT), pair_of(columns)
        if not (chat := pair[0] if pair else chat_of(columns) if name and holds(columns[name]) else prompt_of(columns)):
            return None, reference
        messages = chat.messages
        if messages[-1]["role"] == "assistant":
            messages, reference = messages[:-1], _words(messages[-1]) or reference
        if not messages:
            raise ValueError("the chat has no message before its reply")
        return self._instructed(chat._replace(messages=messages)), reference

    def _instructed(self, chat: Chat) -> Chat:
        messages, options = chat.messages, self.options
        if options.system_instruction and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system_instruction}, *messages]
        kwargs = {} if is_blank(chat.kwargs) else structured(chat.kwargs, "chat_template_kwargs")
        if options.enable_thinking is not None and isinstance(kwargs, dict):
            kwargs = {"enable_thinking": options.enable_thinking} | without_nulls(kwargs)
        return chat._replace(messages=messages, kwargs=kwargs or None)

    def _warn_of_no_chat(self) -> None:
        for name in "system_instruction", "enable_thinking":
            if getattr(self.options, name) is not None:
                warn_once(f"eval.{name} is ignored for rows that have no prompt, or one that is in the template.")


class TextQuestion(Question, Tokens):
    """A prompt or a chat, as in training. A `text` alone is continued as it stands."""

    def select(self, columns: Columns, content_field: str) -> Columns:
        if not self.field_is_prompt:
            return super().select(columns, content_field)
        return {name: value for name, value in columns.items() if name not in CHAT} | {"prompt": columns[content_field]}

    def draft(self, columns: Columns, row: Row) -> Draft:
        if draft := self._rendered(columns):
            self._warn_of_no_chat()
            return self._asking(draft, columns, draft.passages[0].text, _text_of(self._unended(columns), REPLY))
        chat, reference = self._chat(self._unended(columns))
        if chat:
            passage, prompt = prompt_passage(self.tokenizer, as_text_chat(chat)), _shown(chat.messages)
        elif name := find(columns, TEXT):
            self._warn_of_no_chat()
            passage = text_passage(self.tokenizer, prompt := filled_text(columns, name))._replace(after=())
        else:
            raise lacking(columns, "a prompt is in messages, prompt, question, instruction or text")
        return self._asking(Draft([passage]), columns, prompt, reference)

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [draft.example._replace(first=ids_of(tokens[0])) if tokens else draft.example]


class ImageQuestion(TextQuestion):
    """A chat with images, or an image alone, whose caption is its reference."""

    reads_files = True

    def select(self, columns: Columns, content_field: str) -> Columns:
        return super().select(columns, content_field) | {name: columns[name] for name in IMAGE if name in columns}

    def draft(self, columns: Columns, row: Row) -> Draft:
        given = listed_images(columns)
        if not given and (not self.tokenizer.has_template or self._rendered(columns)):
            return super().draft(columns, row)
        chat, reference = self._chat(self._unended(columns))
        if not chat and given:
            chat = self._instructed(Chat([{"role": "user", "content": ""}], kwargs=columns.get("chat_template_kwargs")))
            reference = _text_of(columns, (*TEXT, *REPLY))
        if not chat:
            return super().draft(columns, row)
        messages, images = with_image_parts(chat.messages, given)
        media = [read_media(image, row.folder).data for image in images]
        example = Example(extra={"chat": chat._replace(messages=messages)}, media=media)
        return self._asking(Draft(example=example), columns, _shown(messages), reference)

    def finish(self, example: Example) -> Example:
        if not (chat := example.extra.get("chat")):
            return example
        images = map(decode_image, example.media)

        def placed(part: dict[str, Any]) -> dict[str, Any]:
            return part if part["type"] == "text" else {"type": "image", "image": next(images)}

        messages = [message | {"content": list(map(placed, message["content"]))} for message in chat.messages]
        prompt = self._prompts.encode(messages, chat.tools, chat.kwargs).prompt
        return example._replace(first=np.array(prompt.ids), extra={**example.extra, "inputs": prompt.inputs})

    @cached_property
    def _prompts(self) -> ChatPrompts:
        return ChatPrompts(self.tokenizer)


class SourceQuestion(Question, Seq2Seq):
    """What an encoder-decoder reads: a text, or a recording with the tokens that begin its transcript."""

    def draft(self, columns: Columns, row: Row) -> Draft:
        if self.media:
            if not (draft := self.media.draft(columns, row)):
                raise lacking(columns, "a recording is in audio")
            if draft.example.truncated:
                raise ValueError("the recording is longer than the model can hear; cut it into pieces")
            self._warn_of_no_chat()
            start = [self.hf_config["decoder_start_token_id"], *self._transcript("", columns).before]
            draft = replace(draft, example=draft.example._replace(first=np.array(start)))
            return self._asking(draft, columns, row.where, _text_of(columns, (*TEXT, *REPLY)))
        chat, reference = self._chat(columns)
        if not (source := joined(as_text_chat(chat)) if chat else _text_of(columns, (*TEXT, *SOURCES))):
            raise lacking(columns, "the input is in prompt, question, text or source")
        if not chat:
            self._warn_of_no_chat()
        draft = Draft([text_passage(self.tokenizer, source)])
        return self._asking(draft, columns, source, reference or _text_of(columns, ["summary"]))

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        return [self._with_text(draft.example, tokens[0]) if tokens else draft.example]

    def finish(self, example: Example) -> Example:
        return (
            example._replace(extra={**example.extra, "inputs": self.media.collate([[example]])})
            if self.media
            else example
        )


def _text_of(columns: Columns, names: Sequence[str]) -> str | None:
    if not (name := find(columns, names)) or is_blank(value := columns[name]):
        return None
    return _words(messages_of(value, name)[-1]) if holds_messages(value) else as_text(value, name)


def _words(message: Message) -> str:
    return "".join(part["text"] if part["type"] == "text" else "<image>" for part in as_parts(message["content"] or ""))


def _shown(messages: list[Message]) -> str:
    return _words(messages[0]) if len(messages) == 1 else "\n".join(f"{one['role']}: {_words(one)}" for one in messages)
