"""Chats with images."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from PIL import Image

from easydel.inference.images import ChatImages, decode_image
from easydel.infra.base_module.text.template import Message, as_parts
from easydel.trainers.data.chat.conversations import Chat, chat_of
from easydel.trainers.data.chat.messages import check_messages
from easydel.trainers.data.chat.passages import Passage, chat_passage
from easydel.trainers.data.kinds.base import Batch, Draft, Example, ids_of
from easydel.trainers.data.kinds.media import read_media
from easydel.trainers.data.kinds.text import Tokens
from easydel.trainers.data.sources.columns import IMAGE, TEXT, Columns, as_text, find, is_blank, unknown_columns
from easydel.trainers.data.sources.readers import Row


def listed_images(columns: Columns) -> list[Any]:
    value = columns.get(find(columns, IMAGE) or "image")
    return [] if is_blank(value) else list(value) if isinstance(value, list | tuple) else [value]


def with_image_parts(messages: list[Message], listed: list[Any]) -> tuple[list[Message], list[Any]]:
    """Give every message a list of parts, and gather the images in the order of their places.

    A place is an image part or "<image>" in a text. One with no image of its own takes the next of `listed`.
    """
    unplaced, images = list(listed), []

    def place(part: dict[str, Any]) -> dict[str, Any]:
        if len(part) == 1 + ("index" in part) and not unplaced:
            raise ValueError(f"the chat has more places for images than the row's {len(listed)} images")
        images.append(unplaced.pop(0) if len(part) == 1 + ("index" in part) else part)
        return {"type": "image"}

    converted = []
    for message in messages:
        parts = []
        for part in as_parts(message["content"] or ""):
            if part["type"] != "text":
                parts.append(place(part))
                continue
            for index, text in enumerate(pieces := part["text"].split("<image>")):
                parts += [place({"type": "image"})] if index else []
                text = text.strip("\n") if len(pieces) > 1 else text
                parts += as_parts(text) if text or len(pieces) == 1 else []
        converted.append(message | {"content": parts})
    asker = next((message for message in converted if message["role"] == "user"), None)
    if unplaced and (images or not asker):
        raise ValueError(f"the row has {len(listed)} images, but the chat has places for {len(listed) - len(unplaced)}")
    if unplaced and asker:
        asker["content"] = [{"type": "image"}] * len(unplaced) + [part for part in asker["content"] if part["text"]]
    return converted, images + unplaced


class VisionChat(Tokens):
    """A row has fixed slots for its images' arrays, which follow one another as their tokens do."""

    bucketed = False
    dropped_because = (
        "none has all its images and a reply within {} tokens; raise trainer.max_length, or shrink the images with "
        "model.processor_kwargs"
    )
    reads_files = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._images = ChatImages(self.tokenizer, self.hf_config)

    def select(self, columns: Columns, content_field: str) -> Columns:
        return super().select(columns, content_field) | {n: columns[n] for n in IMAGE if n in columns}

    def draft(self, columns: Columns, row: Row) -> Draft:
        listed = listed_images(columns)
        chat, caption = chat_of(self._unended(columns) if self.limits.rules > 2 else columns), find(columns, TEXT)
        if not chat and listed and caption:
            answer = as_text(columns[caption], caption)
            turns = [{"role": "user", "content": ""}, {"role": "assistant", "content": answer}]
            chat = Chat(turns, kwargs=columns.get("chat_template_kwargs"))
        is_text = not chat or not is_blank(columns.get("input_ids")) or not self.tokenizer.has_template
        if self.limits.rules > 2 and not listed and (is_text or self._rendered_exchange(columns)):
            return self._text_draft(columns, row)
        if not chat:
            raise unknown_columns(columns, "messages, conversations, question and answer, or caption, with images")
        if self.limits.rules > 1:
            check_messages(chat.messages)
        messages, images = with_image_parts(chat.messages, listed)
        if self.limits.rules > 2:  # Some templates take parts only from the user.
            pairs = zip(messages, chat.messages, strict=True)
            messages = [parted if {"type": "image"} in parted["content"] else given for parted, given in pairs]
        media = [read_media(image, row.folder) for image in images]
        expansions = [self._images.expand(decode_image(item.data)) for item in media]

        chat = chat._replace(messages=messages, joint=None)
        passage = chat_passage(self.tokenizer, chat, self.limits.assistant_only_loss)
        sizes = {name: sum(len(arrays[name]) for arrays, _ in expansions) for name in expansions[0][0]} if media else {}
        return Draft(
            [self._with_image_tokens(passage, [text for _, text in expansions])],
            Example(media=[item.data for item in media]),
            sizes,
            [path for item in media for path in item.files],
        )

    def _text_draft(self, columns: Columns, row: Row) -> Draft:
        draft, token = super().draft(columns, row), self._images.token
        if self._images.token_id in ids_of(draft.example.first) or any(token in one.text for one in draft.passages):
            raise ValueError(f"the row holds {token}, but no image")
        return draft

    def _with_image_tokens(self, passage: Passage, expansions: list[str]) -> Passage:
        text, token = self._images.fill(passage.text, expansions), self._images.mark
        ends = list(accumulate(len(piece) + len(token) for piece in passage.text.split(token)[:-1]))

        def moved(position: int) -> int:
            return position + sum(
                len(text) - len(token) for text, end in zip(expansions, ends, strict=True) if end <= position
            )

        spans = passage.spans and [(moved(start), moved(end)) for start, end in passage.spans]
        return Passage(text, spans, before=self.tokenizer.affixes[0])

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        if not draft.example.media:
            return super().fit(draft, tokens)
        is_image = ids_of(tokens[0]) == self._images.token_id
        if is_image[self.max_length :].any():  # An image is seen whole or not at all.
            return []
        examples = super().fit(draft, [np.where(is_image, np.uint32(self._images.token_id), tokens[0])])
        length = min(len(tokens[0]), self.max_length)
        draft.notes = {name: (size, length) for name, size in draft.notes.items()}
        return [example._replace(media=draft.example.media) for example in examples]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        """An array's notes are each example's size along its first axis, and that example's length."""
        sample = self._images.expand(Image.new("RGB", (64, 64)))[0] if "pixel_values" in notes else {}
        self._arrays = {name: (notes[name], array.shape[1:], array.dtype) for name, array in sample.items()}

    def _slots(self, needs: set[tuple[int, int]], width: int) -> int:
        """Enough for any row. A packed one has no more for each token than the densest example has."""
        if not self.packed:
            return max(size for size, _ in needs)
        unit = math.gcd(*(size for size, _ in needs))
        return unit * max((size * width // length // unit for size, length in needs if length <= width), default=1)

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        images = {
            name: np.zeros((len(rows), self._slots(needs, width), *shape), dtype)
            for name, (needs, shape, dtype) in self._arrays.items()
        }
        for index, row in enumerate(rows):
            expansions = [self._images.expand(decode_image(data))[0] for example in row for data in example.media]
            for name in images if expansions else ():
                array = np.concatenate([arrays[name] for arrays in expansions])
                images[name][index, : len(array)] = array
        return super().collate(rows, width) | images


class StreamedChat(VisionChat):
    """Text for a model with images."""

    def draft(self, columns: Columns, row: Row) -> Draft:
        if (draft := super().draft(columns, row)).example.media:
            raise ValueError("chats with images take their shapes from the whole data; leave mixture.streaming unset")
        return draft
