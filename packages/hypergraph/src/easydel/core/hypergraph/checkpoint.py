"""The checkpoint format: a folder with `graph.json` and an Orbax checkpoint of the arrays that it refers to.

`graph.json` holds the format version, all state but device arrays, and a checksum of itself and of every other file.
It appears last, by a rename, so a kill at any moment leaves either the old checkpoint or the new one.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from .encoding import Stored
from .placement import exchange

FORMAT = 1
INDEX = "graph.json"


class DamagedCheckpoint(ValueError):
    """A checkpoint's files are not those that were written."""


def read_index(folder: Path) -> dict[str, Any]:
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


def read_verified(folder: Path) -> dict[str, Any]:
    """The index, once every file matches its checksum. Processes share the reading and reach one verdict."""
    content = read_index(folder)
    names = list(content["files"])
    mine = names[jax.process_index() :: jax.process_count()]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda name: _checksum(folder / name) if (folder / name).is_file() else None, mine)
        bad = [names.index(name) for name, sums in zip(mine, found, strict=True) if sums != content["files"][name]]
    if (worst := int(exchange([max(bad, default=-1)])().max())) >= 0:
        raise DamagedCheckpoint(f"checkpoint {folder} is damaged: {names[worst]} is missing, cut short or changed")
    return content


def read_arrays(folder: Path, content: dict[str, Any], tree: Any) -> Any:
    """`tree` with each `Stored` replaced by its array. Arrays that it doesn't mention are not read."""
    wanted: dict[str, Stored] = {}
    _map_stored(lambda stored: wanted.setdefault(stored.key, stored), tree)
    if not wanted:
        return tree
    import orbax.checkpoint as ocp

    anywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "devices"), jax.P())
    default = anywhere if jax.process_count() > 1 else jax.sharding.SingleDeviceSharding(jax.devices()[0])
    item = {key: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=s.sharding or default) for key, s in wanted.items()}
    arguments = ocp.args.PyTreeRestore(item, ocp.checkpoint_utils.construct_restore_args(item), partial_restore=True)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
        arrays = reader.restore(folder.resolve() / content["arrays"], arguments)
    return _map_stored(lambda stored: arrays[stored.key], tree)


def _map_stored(function: Callable[[Stored], Any], tree: Any) -> Any:
    """Unlike `jax.tree.map`, this keeps a dict's order and takes keys that can't be sorted."""
    if isinstance(tree, dict):
        return {key: _map_stored(function, value) for key, value in tree.items()}
    if isinstance(tree, Stored):
        return function(tree)
    if jax.tree_util.all_leaves([tree]):
        return tree
    return jax.tree.map(lambda child: _map_stored(function, child), tree, is_leaf=lambda child: child is not tree)


class Writer:
    """Writes one checkpoint at a time, in the background. Every process must make the same calls."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="hypergraph-save")
        self._pending: Future[None] | None = None
        self._last: tuple[Path, dict[str, weakref.ref[jax.Array]]] | None = None

    def write(
        self,
        folder: Path,
        content: dict[str, Any],
        arrays: dict[str, jax.Array],
        then: Callable[[], None] | None = None,
    ) -> None:
        """Returns once the arrays are safe from donation. `then` runs on the first process when all is on disk."""
        self.wait()
        folder = folder.resolve()
        if folder.exists() and not (folder / INDEX).is_file() and (folder.is_file() or any(folder.iterdir())):
            raise ValueError(f"{folder} exists and is not a checkpoint; save to another path")
        staging = folder.with_name(f".{folder.name}.partial")
        reuse = self._holds(folder, arrays)
        self._last = folder, {key: weakref.ref(array) for key, array in arrays.items()}
        checkpointer = None
        try:
            if jax.process_index() == 0:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)
            if arrays and not reuse:
                checkpointer = _start_writing(staging / "arrays", arrays)
        except Exception as error:
            raise self._failure(folder, staging, error) from error

        def finish() -> None:
            try:
                if checkpointer:
                    checkpointer.wait_until_finished()
                    checkpointer.close()
                    logging.getLogger("absl").removeFilter(_is_no_traceback)
                if jax.process_index() == 0:
                    _commit(staging, folder, content, reuse)
            except Exception as error:
                raise self._failure(folder, staging, error) from error
            if then and jax.process_index() == 0:
                then()

        self._pending = self._thread.submit(finish)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _holds(self, folder: Path, arrays: dict[str, jax.Array]) -> bool:
        """Whether the last write put these very arrays there, as when only an evaluation has run since."""
        if self._last is None or self._last[0] != folder or self._last[1].keys() != arrays.keys():
            return False
        same = all(self._last[1][key]() is array for key, array in arrays.items())
        return bool(exchange([same and (jax.process_index() > 0 or (folder / INDEX).is_file())])().all())

    def _failure(self, folder: Path, staging: Path, error: Exception) -> OSError:
        self._last = None
        shutil.rmtree(staging, ignore_errors=True)
        reason = str(error).split(" [source locations")[0]
        return OSError(f"could not write checkpoint {folder}; earlier checkpoints are whole. The cause: {reason}")


def _is_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write at length. The one error that we raise says it all."""
    return not record.exc_info


def _start_writing(folder: Path, arrays: dict[str, jax.Array]) -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_no_traceback)
    # Weights hardly compress, and trying takes cores from the step.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False)
    options = ocp.AsyncOptions(create_directories_asynchronously=False)
    checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
    # This returns once the values are in host memory. On a CPU they are views of the arrays' own buffers, which JAX
    # won't let a step overwrite: it copies them then, and so only if training goes on.
    checkpointer.save(folder, args=ocp.args.PyTreeSave(arrays))
    return checkpointer


def _commit(staging: Path, folder: Path, content: dict[str, Any], reuse: bool) -> None:
    replacing = (folder / INDEX).is_file()
    if reuse:
        old = read_index(folder)
        name, files = old["arrays"], old["files"]
    else:
        taken = {path.name for path in folder.glob("arrays*")}
        name = next(name for n in range(len(taken) + 1) if (name := f"arrays.{n}" if n else "arrays") not in taken)
        paths = sorted(path for path in (staging / "arrays").rglob("*") if path.is_file())
        with ThreadPoolExecutor(4) as pool:
            names = [f"{name}/{path.relative_to(staging / 'arrays').as_posix()}" for path in paths]
            files = dict(zip(names, pool.map(lambda path: _checksum(path, sync=True), paths), strict=True))
        if paths:
            (staging / "arrays").rename((folder if replacing else staging) / name)
    body = json.dumps({**content, "arrays": name, "files": files})
    with open(staging / INDEX, "w", encoding="utf-8") as file:
        file.write(f'{{"format": {FORMAT}, "crc32": {zlib.crc32(body.encode())}, "content": {body}}}\n')
        file.flush()
        os.fsync(file.fileno())
    if replacing:
        (staging / INDEX).replace(folder / INDEX)
        _sync(folder)
        for path in (staging, *(path for path in folder.glob("arrays*") if path.name != name)):
            shutil.rmtree(path)
    else:
        _sync(staging)
        staging.replace(folder)
        _sync(folder.parent)


def _checksum(path: Path, sync: bool = False) -> list[int]:
    size = checksum = 0
    with open(path, "rb") as file:
        if sync:
            os.fsync(file.fileno())
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
