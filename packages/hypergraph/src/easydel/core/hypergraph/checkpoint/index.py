"""The checkpoint format: a folder with `graph.json` and an Orbax checkpoint of the arrays that it refers to.

`graph.json` holds the format version, all state but device arrays, a checksum of itself, each array's digest and each
file's size. Format 1 has no digests, and a checksum after each size.
"""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from ..launch.cluster import exchange

FORMAT = 2
INDEX = "graph.json"
Content = dict[str, Any]  # The JSON under "content" in the index.


class DamagedCheckpoint(ValueError):
    """A checkpoint's files are not those that were written."""


def read_index(folder: Path) -> Content:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        version, checksum, content = int(index["format"]), index.get("crc32"), index.get("content")
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(f"checkpoint {folder} has no {INDEX}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"checkpoint {folder} is damaged: {INDEX} can't be read") from None
    if version > FORMAT:
        raise ValueError(f"checkpoint {folder} has format {version}, newer than {FORMAT}; upgrade easydel-hypergraph")
    if checksum != zlib.crc32(json.dumps(content).encode()):
        raise DamagedCheckpoint(f"checkpoint {folder} is damaged: {INDEX} has changed since it was written")
    return content


def read_verified(folder: Path) -> Content:
    """The index, once every file is as it says. Processes share the looking and reach one verdict."""
    content = read_index(folder)
    names = list(content["files"])

    def is_whole(name: str) -> bool:
        path, (size, *checksum) = folder / name, content["files"][name]
        return path.is_file() and path.stat().st_size == size and (not checksum or checksum == [_checksum(path)])

    mine = names[jax.process_index() :: jax.process_count()]
    with ThreadPoolExecutor(8) as pool:
        bad = [names.index(name) for name, whole in zip(mine, pool.map(is_whole, mine), strict=True) if not whole]
    if (worst := int(exchange([max(bad, default=-1)])().max())) >= 0:
        raise DamagedCheckpoint(f"checkpoint {folder} is damaged: {names[worst]} is missing, cut short or changed")
    return content


def write_index(folder: Path, content: Content) -> None:
    body = json.dumps(content)
    with open(folder / INDEX, "w", encoding="utf-8") as file:
        file.write(f'{{"format": {FORMAT}, "crc32": {zlib.crc32(body.encode())}, "content": {body}}}\n')
    sync(folder / INDEX, folder)


def sync(*paths: Path) -> None:
    """Puts files and folders on disk, which Orbax leaves to the system."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
