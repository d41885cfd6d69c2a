"""How a model's weights are known again, wherever they have moved."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from easydel.inference.host.cache import cache_folder, digest, file_digest

_SAMPLE_BYTES = 1 << 16


def local_folder(name: str | None) -> Path | None:
    return path if name and (path := Path(name).expanduser()).is_dir() else None


def weights_digest(folder: Path, remember: bool = True) -> str:
    """Covers every byte of every tensor. A large file that is remembered is read again only once it has changed."""
    return files_digest(sorted(folder.glob("*.safetensors")), remember)


def files_digest(paths: Iterable[Path], remember: bool = True) -> str:
    memory = cache_folder() / "digests" if remember else None
    with ThreadPoolExecutor(8) as pool:
        return digest(list(pool.map(lambda path: file_digest(path, memory), paths)))


def sampled_identity(name: str | None) -> str | None:
    """What format 1 recorded: a Hub model's name, or a digest of nine samples of each of a folder's files."""
    if (folder := local_folder(name)) is None:
        return name
    samples = []
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for eighth in range(9):
                file.seek(max(0, size - _SAMPLE_BYTES) * eighth // 8)
                samples.append([size, file.read(_SAMPLE_BYTES).hex()])
    return f"a folder with weights {digest(samples)[:12]}"
