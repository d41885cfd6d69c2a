"""Chats with images. transformers' own processors for them need torchvision, so only its image processors are used."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from PIL import Image

from easydel.infra.base_module.text.template import Message, as_parts
from easydel.infra.factory.hub import Json
from easydel.trainers.data.chat.conversations import Chat, chat_of
from easydel.trainers.data.chat.messages import check_messages
from easydel.trainers.data.chat.passages import Passage, chat_passage
from easydel.trainers.data.kinds.base import Batch, Draft, Example, ids_of
from easydel.trainers.data.kinds.inputs import ImageInput
from easydel.trainers.data.kinds.media import decode_image, read_media
from easydel.trainers.data.kinds.text import Tokens
from easydel.trainers.data.sources.columns import IMAGE, TEXT, Columns, as_text, find, is_blank, unknown_columns
from easydel.trainers.data.sources.readers import Row

# From an image processor, an image, config.json and the image token: the arrays for that image, whose first axis
# a row's images are joined along, and the text that replaces the token.
_Expansion = tuple[dict[str, np.ndarray], str]


def _llava(processor: Any, image: Image.Image, config: Json, token: str) -> _Expansion:
    pixels = processor([image], return_tensors="np")["pixel_values"]
    vision = config.get("vision_config") or {}
    patch = vision.get("patch_size", 14)
    count = (pixels.shape[-2] // patch) * (pixels.shape[-1] // patch)
    count += vision.get("model_type", "clip_vision_model") == "clip_vision_model"  # its class token
    count -= config.get("vision_feature_select_strategy", "default") == "default"
    return {"pixel_values": pixels}, token * count


def _idefics3(processor: Any, image: Image.Image, config: Json, token: str) -> _Expansion:
    output = processor([[image]], return_row_col_info=True, return_tensors="np")
    pixels, rows, columns = output["pixel_values"][0], int(output["rows"][0][0]), int(output["cols"][0][0])
    side = pixels.shape[-1] // config["vision_config"].get("patch_size", 32) // config.get("scale_factor", 2)
    fence, tile = "<fake_token_around_image>", token * side**2
    grid = "".join(
        "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        for row in range(rows)
    )
    arrays = {"pixel_values": pixels, "pixel_attention_mask": output["pixel_attention_mask"][0].astype(bool)}
    return arrays, (grid and grid + "\n") + f"{fence}<global-img>{tile}{fence}"


def _qwen2_vl(processor: Any, image: Image.Image, config: Json, token: str) -> _Expansion:
    output = processor([image], return_tensors="np")
    arrays = {"pixel_values": output["pixel_values"], "image_grid_thw": output["image_grid_thw"].astype(np.int32)}
    return arrays, token * (len(output["pixel_values"]) // processor.merge_size**2)


_EXPANSIONS: dict[str, Callable[..., _Expansion]] = {"llava": _llava, "idefics3": _idefics3, "qwen2_vl": _qwen2_vl}


def _with_image_parts(messages: list[Message], listed: list[Any]) -> tuple[list[Message], list[Any]]:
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
    packs = False
    bucketed = False
    streams = False
    dropped_because = (
        "none has all its images and a reply within {} tokens; raise trainer.max_length, or shrink the images with "
        "model.processor_kwargs"
    )
    reads_files = True

    def __post_init__(self) -> None:
        super().__post_init__()
        family = self.hf_config.get("model_type")
        if family not in _EXPANSIONS:
            raise ValueError(f"chats with images work for {', '.join(_EXPANSIONS)}, but not for {family}")
        self._expansion = _EXPANSIONS[family]
        image_id = self.hf_config.get("image_token_id", self.hf_config.get("image_token_index"))
        if image_id is None or not (token := self.tokenizer.backend.id_to_token(image_id)):
            raise ValueError(f"the tokenizer lacks config.json's image_token_id, {image_id}")
        self._image_id, self._token = int(image_id), str(token)
        self._input = ImageInput(self.tokenizer)

    def _expand(self, image: Image.Image) -> _Expansion:
        return self._expansion(self._input.processor, image, self.hf_config, self._token)

    def select(self, columns: Columns, content_field: str) -> Columns:
        return super().select(columns, content_field) | {n: columns[n] for n in IMAGE if n in columns}

    def draft(self, columns: Columns, row: Row) -> Draft:
        value = columns.get(find(columns, IMAGE) or "image")
        listed = [] if is_blank(value) else list(value) if isinstance(value, list | tuple) else [value]
        chat, caption = chat_of(columns), find(columns, TEXT)
        if not chat and listed and caption:
            answer = as_text(columns[caption], caption)
            turns = [{"role": "user", "content": ""}, {"role": "assistant", "content": answer}]
            chat = Chat(turns, kwargs=columns.get("chat_template_kwargs"))
        if not chat:
            raise unknown_columns(columns, "messages, conversations, question and answer, or caption, with images")
        if self.limits.rules > 1:
            check_messages(chat.messages)
        messages, images = _with_image_parts(chat.messages, listed)
        media = [read_media(image, row.folder) for image in images]
        expansions = [self._expand(decode_image(item.data)) for item in media]

        chat = chat._replace(messages=messages, joint=None)
        passage = chat_passage(self.tokenizer, chat, self.limits.assistant_only_loss)
        sizes = {name: sum(len(arrays[name]) for arrays, _ in expansions) for name in expansions[0][0]} if media else {}
        return Draft(
            [self._with_image_tokens(passage, [text for _, text in expansions])],
            Example(media=[item.data for item in media]),
            sizes,
            [path for item in media for path in item.files],
        )

    def _with_image_tokens(self, passage: Passage, expansions: list[str]) -> Passage:
        pieces = passage.text.split(self._token)
        if len(pieces) != len(expansions) + 1:
            raise ValueError(
                f"the chat template writes {self._token} {len(pieces) - 1} times for {len(expansions)} images"
            )
        ends = list(accumulate(len(piece) + len(self._token) for piece in pieces[:-1]))

        def moved(position: int) -> int:
            return position + sum(
                len(text) - len(self._token) for text, end in zip(expansions, ends, strict=True) if end <= position
            )

        text = "".join(piece + expansion for piece, expansion in zip(pieces, [*expansions, ""], strict=True))
        spans = passage.spans and [(moved(start), moved(end)) for start, end in passage.spans]
        return Passage(text, spans, before=self.tokenizer.affixes[0])

    def fit(self, draft: Draft, tokens: list[np.ndarray]) -> list[Example]:
        is_image = ids_of(tokens[0]) == self._image_id
        if is_image[self.max_length :].any():  # An image is seen whole or not at all.
            return []
        examples = super().fit(draft, [np.where(is_image, np.uint32(self._image_id), tokens[0])])
        return [example._replace(media=draft.example.media) for example in examples]

    def survey(self, notes: Mapping[str, set[Any]]) -> None:
        sample = self._expand(Image.new("RGB", (64, 64)))[0] if notes else {}
        self._slots = {name: ((max(notes[name]), *array.shape[1:]), array.dtype) for name, array in sample.items()}

    def collate(self, rows: list[list[Example]], width: int) -> Batch:
        images = {name: np.zeros((len(rows), *shape), dtype) for name, (shape, dtype) in self._slots.items()}
        for index, row in enumerate(rows):
            expansions = [self._expand(decode_image(data))[0] for example in row for data in example.media]
            for name in images if expansions else ():
                array = np.concatenate([arrays[name] for arrays in expansions])
                images[name][index, : len(array)] = array
        return super().collate(rows, width) | images
