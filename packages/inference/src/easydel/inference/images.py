"""Images in chats. transformers' processors for them need torchvision, so only its image processors are used."""

import base64
import copy
import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np
from PIL import Image, ImageOps

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json

# For one prompt. A processor scales an image's short side up, so a thin one may grow without bound.
MAX_IMAGES, MAX_PIXELS, MAX_ASPECT = 16, 50_000_000, 200

# The arrays for one image, whose first axis a row's images are joined along, and the text that stands for it.
Expansion = tuple[dict[str, np.ndarray], str]


def _llava(model: "ChatImages", image: Image.Image) -> Expansion:
    pixels = model.processor([image], return_tensors="np")["pixel_values"]
    vision = model.config.get("vision_config") or {}
    patch = vision.get("patch_size", 14)
    count = (pixels.shape[-2] // patch) * (pixels.shape[-1] // patch)
    count += vision.get("model_type", "clip_vision_model") == "clip_vision_model"  # its class token
    count -= model.config.get("vision_feature_select_strategy", "default") == "default"
    return {"pixel_values": pixels}, model.token * count


def _idefics3(model: "ChatImages", image: Image.Image) -> Expansion:
    output, config = model.processor([[image]], return_row_col_info=True, return_tensors="np"), model.config
    pixels, rows, columns = output["pixel_values"][0], int(output["rows"][0][0]), int(output["cols"][0][0])
    side = pixels.shape[-1] // config["vision_config"].get("patch_size", 32) // config.get("scale_factor", 2)
    fence, tile = "<fake_token_around_image>", model.token * side**2
    grid = "".join(
        "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        for row in range(rows)
    )
    arrays = {"pixel_values": pixels, "pixel_attention_mask": output["pixel_attention_mask"][0].astype(bool)}
    return arrays, (grid and grid + "\n") + f"{fence}<global-img>{tile}{fence}"


def _qwen(model: "ChatImages", image: Image.Image) -> Expansion:
    output = model.processor([image], return_tensors="np")
    arrays = {"pixel_values": output["pixel_values"], "image_grid_thw": output["image_grid_thw"].astype(np.int32)}
    return arrays, model.token * (len(output["pixel_values"]) // model.processor.merge_size**2)


def _gemma3(model: "ChatImages", image: Image.Image) -> Expansion:
    """With pan and scan, crops follow the image. The words that introduce them are those it was trained with."""
    unset = {name: value for name, value in _PAN_AND_SCAN.items() if getattr(model.processor, name) is None}
    pixels = model.processor([image], return_tensors="np", **unset)["pixel_values"]
    text = (
        f"\n\n{model.mark}{model.token * model.config.get('mm_tokens_per_image', 256)}{model.named('eoi', 256000)}\n\n"
    )
    if crops := " ".join([text] * (len(pixels) - 1)):
        text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
    return {"pixel_values": pixels}, text


def _gemma4(model: "ChatImages", image: Image.Image) -> Expansion:
    output = model.processor([image], return_tensors="np")
    places, count = output["image_position_ids"].astype(np.int32), int(output["num_soft_tokens_per_image"][0])
    text = model.named("boi", 255999) + model.token * count + model.named("eoi", 258882)
    return {"pixel_values": output["pixel_values"], "image_position_ids": places}, text


def _mistral3(model: "ChatImages", image: Image.Image) -> Expansion:
    """As a run of patches, so that images of different shapes need no padding to one."""
    patch = (model.config.get("vision_config") or {"patch_size": 14}).get("patch_size", 16)
    side = patch * (merge := model.config.get("spatial_merge_size", 2))
    pixels = model.processor([image], patch_size=side, return_tensors="np")["pixel_values"][0]
    channels, rows, columns = len(pixels), pixels.shape[1] // side, pixels.shape[2] // side
    squares = pixels[:, : rows * side, : columns * side].reshape(channels, rows, merge, patch, columns, merge, patch)
    arrays = {
        "pixel_values": squares.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, channels * patch**2),
        "image_sizes": np.array([[rows * side, columns * side]], np.int32),
    }
    return arrays, "[IMG_BREAK]".join([model.token * columns] * rows) + "[IMG_END]"


_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_EXPANSIONS: dict[str, Callable[["ChatImages", Image.Image], Expansion]] = {
    "llava": _llava,
    "idefics3": _idefics3,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}


class ChatImages:
    """Turns images into a model's inputs, and into the tokens that stand for them. `config` is its config.json.

    The chat template writes `mark` for an image, and the model reads a feature at each `token`.
    """

    def __init__(self, tokenizer: Tokenizer, config: Json):
        self._tokenizer, self.config, self._family = tokenizer, config, config.get("model_type")
        if self._family not in _EXPANSIONS:
            raise ValueError(f"chats with images work for {', '.join(_EXPANSIONS)}, but not for {self._family}")
        self.token = self.named("image")
        self.token_id = cast(int, tokenizer.backend.token_to_id(self.token))
        self.mark = self.named("boi", 255999) if self._family == "gemma3" else self.token

    def named(self, name: str, default: int | None = None) -> str:
        """The token whose id config.json gives as `<name>_token_id`."""
        found = self.config.get(f"{name}_token_id", self.config.get(f"{name}_token_index", default))
        if found is None or not (token := self._tokenizer.backend.id_to_token(found)):
            raise ValueError(f"the tokenizer lacks config.json's {name}_token_id, {found}")
        return str(token)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self._tokenizer)

    def expand(self, image: Image.Image) -> Expansion:
        return _EXPANSIONS[str(self._family)](self, image)

    def fill(self, text: str, expansions: Sequence[str]) -> str:
        """`text` with each mark replaced by its expansion."""
        pieces = text.split(self.mark)
        if len(pieces) != len(expansions) + 1:
            raise ValueError(
                f"the chat template writes {self.mark} {len(pieces) - 1} times for {len(expansions)} images"
            )
        if any(self.token in piece for piece in pieces):
            raise ValueError(f"the text holds {self.token}, which only an image may stand for")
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
    if not changes:
        return processor
    # Qwen's takes min_pixels and max_pixels, has no attribute for them, and writes them into the size it is given.
    taken = getattr(getattr(processor, "valid_kwargs", None), "__annotations__", ())
    if unknown := [name for name in changes if not hasattr(processor, name) and name not in taken]:
        raise ValueError(f"model.processor_kwargs: {type(processor).__name__} has no setting {unknown[0]!r}")
    given = copy.deepcopy(changes)
    processor = loader.from_pretrained(folder, trust_remote_code=False, **options, **given)
    if "max_pixels" in taken and given.get("size") != changes.get("size"):
        warn_once("model.processor_kwargs: this model's min_pixels and max_pixels override size, so set those instead.")
    return processor
