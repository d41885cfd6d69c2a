"""Images and audio: found where a row says, checked once, kept encoded, and decoded for each batch."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from easydel.inference.images import as_rgb
from easydel.trainers.data.sources.columns import is_blank

MAX_MEDIA_BYTES = 64 * 2**20


class Media(NamedTuple):
    data: bytes
    files: tuple[Path, ...] = ()  # where it was read, if from a file


def read_media(value: Any, folder: Path) -> Media:
    """From a path (relative to `folder`, or else to the working folder), bytes, a data URL or a decoded object."""
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        as_rgb(value).save(buffer, "PNG", compress_level=1)
        return Media(buffer.getvalue())
    if isinstance(value, Mapping):
        if value.get("array") is not None and value.get("sampling_rate"):
            return Media(_as_wav(np.asarray(value["array"], np.float32), int(value["sampling_rate"])))
        keys = ("bytes", "image", "image_url", "path", "url")
        return read_media(next((value[key] for key in keys if not is_blank(value.get(key))), None), folder)
    if isinstance(value, bytes):
        return Media(value)
    if is_blank(value) or not isinstance(value, str | Path):
        raise ValueError("an image or a recording must be a path, bytes, a PIL image, or {array, sampling_rate}")
    name = str(value).strip()
    if name.startswith("data:"):
        return Media(base64.b64decode(name.partition(",")[2]))
    if "://" in name:
        raise ValueError(f"{name[:80]} is a URL, and nothing is downloaded; save the file and give its path")
    try:
        path = Path(os.path.expanduser(name.replace("\\", "/")))  # pathlib's would raise for a file named ~1.png.
        found = next((place for place in (folder / path, path) if place.is_file()), None)
        if not found:
            raise ValueError(f"the file {name[:200]} is not in {folder.absolute()}")
        if found.stat().st_size > MAX_MEDIA_BYTES:
            raise ValueError(f"{found} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
        return Media(found.read_bytes(), (found,))
    except OSError as error:
        raise ValueError(f"the file {name[:200]} can't be read: {error.strerror}") from None


def _as_wav(samples: np.ndarray, rate: int) -> bytes:
    from scipy.io import wavfile  # soundfile would write the time of day into the header.

    buffer = io.BytesIO()
    wavfile.write(buffer, rate, samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples)
    return buffer.getvalue()


def decode_audio(data: bytes, seconds: float, rate: int | None = None) -> tuple[np.ndarray, bool]:
    """The first `seconds` in mono, resampled if `rate` is given, and whether there was more."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            samples = file.read(round(seconds * file.samplerate), "float32", always_2d=True).mean(axis=1)
            native, longer = file.samplerate, len(file.read(1)) > 0
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the audio can't be decoded as WAV, FLAC, Ogg or MP3: {error.error_string}") from None
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError("the audio is empty, or has samples that are not finite")
    if rate and rate != native:
        from scipy.signal import resample_poly

        samples = resample_poly(samples, rate, native)
    return samples, longer
