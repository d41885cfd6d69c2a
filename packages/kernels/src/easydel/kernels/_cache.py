"""What trials have found, kept between runs for one kind of device and one set of versions."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path

from ._device import Device

_LIBRARIES = ("jax", "libtpu", "triton", "nvidia-cudnn", "nvidia-cublas")


def recall(device: Device, question: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return _path(device, question).read_text("utf-8")
    return None


def remember(device: Device, question: str, answer: str) -> None:
    """A cache that can't be written only costs the next run its trials."""
    with contextlib.suppress(OSError):
        path = _path(device, question)
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, answer)


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old text or the new, never a part."""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging:
        (staged := Path(staging) / path.name).write_text(text, "utf-8")
        staged.replace(path)


def _path(device: Device, question: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = repr((device.kind, device.local.client.platform_version, _versions(), question))
    return home / "easydel" / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _versions() -> list[str]:
    """Of the compilers, and of our own source, which a checkout can change under one version number."""
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))
    installed = (f"{one.name} {one.version}" for one in importlib.metadata.distributions())
    return [source.hexdigest(), *sorted(name for name in installed if name.startswith(_LIBRARIES))]
