"""Images in chats. transformers' processors for them need torchvision, so only its image processors are used."""

import base64
import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.factory.hub import Json

# For one prompt. A processor scales an image's short side up, so a thin one may grow without bound.
MAX_IMAGES, MAX_PIXELS, MAX_ASPECT = 16, 50_000_000, 200

# From an image processor, an image, config.json and the image token: the arrays for that image, whose first axis
# a row's images are joined along, and the text that replaces the token.
Expansion = tuple[dict[str, np.ndarray], str]


def _llava(processor: Any, image: Image.Image, config: Json, token: str) -> Expansion:
    pixels = processor([image], return_tensors="np")["pixel_values"]
    vision = config.get("vision_config") or {}
    patch = vision.get("patch_size", 14)
    count = (pixels.shape[-2] // patch) * (pixels.shape[-1] // patch)
    count += vision.get("model_type", "clip_vision_model") == "clip_vision_model"  # its class token
    count -= config.get("vision_feature_select_strategy", "default") == "default"
    return {"pixel_values": pixels}, token * count


def _idefics3(processor: Any, image: Image.Image, config: Json, token: str) -> Expansion:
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


def _qwen2_vl(processor: Any, image: Image.Image, config: Json, token: str) -> Expansion:
    output = processor([image], return_tensors="np")
    arrays = {"pixel_values": output["pixel_values"], "image_grid_thw": output["image_grid_thw"].astype(np.int32)}
    return arrays, token * (len(output["pixel_values"]) // processor.merge_size**2)


_EXPANSIONS: dict[str, Callable[..., Expansion]] = {"llava": _llava, "idefics3": _idefics3, "qwen2_vl": _qwen2_vl}


class ChatImages:
    """Turns images into a model's inputs, and into the tokens that stand for them. `config` is its config.json."""

    def __init__(self, tokenizer: Tokenizer, config: Json):
        self._tokenizer, self._config, self._family = tokenizer, config, config.get("model_type")
        if self._family not in _EXPANSIONS:
            raise ValueError(f"chats with images work for {', '.join(_EXPANSIONS)}, but not for {self._family}")
        token_id = config.get("image_token_id", config.get("image_token_index"))
        if token_id is None or not (token := tokenizer.backend.id_to_token(token_id)):
            raise ValueError(f"the tokenizer lacks config.json's image_token_id, {token_id}")
        self.token_id, self.token = int(token_id), str(token)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self._tokenizer)

    def expand(self, image: Image.Image) -> Expansion:
        return _EXPANSIONS[str(self._family)](self.processor, image, self._config, self.token)

    def fill(self, text: str, expansions: Sequence[str]) -> str:
        """`text` with each image token replaced by its expansion."""
        pieces = text.split(self.token)
        if len(pieces) != len(expansions) + 1:
            raise ValueError(
                f"the chat template writes {self.token} {len(pieces) - 1} times for {len(expansions)} images"
            )
        return "".join(piece + expansion for piece, expansion in zip(pieces, [*expansions, ""], strict=True))

    def prompt(self, text: str, sources: Sequence[Any]) -> tuple[str, dict[str, np.ndarray]]:
        """A rendered chat with its images' tokens, and one row's other inputs as transformers shapes them."""
        arrays, texts = zip(*map(self.expand, _read(sources)), strict=True)
        inputs = {name: np.concatenate([one[name] for one in arrays]) for name in arrays[0]}
        if self._family == "idefics3":
            inputs = {name: array[None] for name, array in inputs.items()}
        return self.fill(text, texts), inputs


def _read(sources: Sequence[Any]) -> Iterator[Image.Image]:
    """Checks every header against the limits before it decodes any image."""
    if len(sources) > MAX_IMAGES:
        raise ValueError(f"a chat may have at most {MAX_IMAGES} images, not {len(sources)}")
    with _decoding():
        images = [source if isinstance(source, Image.Image) else _open(_data_of(source)) for source in sources]
    if (pixels := sum(image.width * image.height for image in images)) > MAX_PIXELS:
        raise ValueError(f"a chat's images may have at most {MAX_PIXELS:,} pixels in all, not {pixels:,}")
    for width, height in (image.size for image in images):
        if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
            raise ValueError(f"an image is {width} by {height}; one side may be at most {MAX_ASPECT} times the other")
    while images:
        with _decoding():
            image = as_rgb(images.pop(0))
        yield image


def _data_of(url: Any) -> bytes:
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise ValueError(
            "an image must be a data: URL, or from Python a PIL image. No URL is fetched and no path is opened, "
            "since a request could then read whatever this machine can"
        )
    header, _, data = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        pass
    raise ValueError("an image's URL must be data:image/TYPE;base64, and then valid base64")


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF"))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise ValueError("the image is not PNG, JPEG, WebP, BMP, GIF or TIFF") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image can't be decoded: {error}") from None
    except (struct.error, TypeError, AttributeError):  # PIL lets these out.
        raise ValueError("the image can't be decoded: its metadata is damaged") from None


def as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # PIL would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def decode_image(data: bytes) -> Image.Image:
    with _decoding():
        return as_rgb(_open(data))


def load_processor(tokenizer: Tokenizer, audio: bool = False) -> Any:
    """The model's image processor or feature extractor, on the paths that need neither torch nor torchvision."""
    import transformers

    folder, changes = tokenizer.processor_folder, tokenizer.processor_kwargs
    loader, options = (
        (transformers.AutoFeatureExtractor, {}) if audio else (transformers.AutoImageProcessor, {"backend": "pil"})
    )
    processor = loader.from_pretrained(folder, trust_remote_code=False, **options)
    if unknown := [name for name in changes if not hasattr(processor, name)]:
        raise ValueError(f"model.processor_kwargs: {type(processor).__name__} has no setting {unknown[0]!r}")
    return loader.from_pretrained(folder, trust_remote_code=False, **options, **changes) if changes else processor
