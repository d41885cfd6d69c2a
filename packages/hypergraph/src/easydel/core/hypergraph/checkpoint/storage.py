"""Orbax, which writes and reads the arrays. It can miss a flipped bit, so we add their digests."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ..launch.cluster import exchange
from .digest import digest, own_shards
from .encoding import Stored
from .index import Content, DamagedCheckpoint, sync, write_index

_MEETING_SECONDS = 10


def open_manager(root: Path, name: str, content: Content) -> ocp.CheckpointManager:
    """A manager of the steps that `root` has at this moment, ready to save `content` with arrays under `name`."""
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handlers.add(name, ocp.args.PyTreeSave, _Handler(name, content))
    options = ocp.CheckpointManagerOptions(
        temporary_path_class=_Partial,
        lightweight_initialize=True,  # It reads nothing of the steps, so a damaged one is no obstacle.
        async_options=ocp.AsyncOptions(barrier_sync_fn=_barrier, create_directories_asynchronously=False),
    )
    return ocp.CheckpointManager(root, options=options, handler_registry=handlers)


def start_saving(manager: ocp.CheckpointManager, step: int, name: str, arrays: dict[str, jax.Array]) -> None:
    # This returns once the values are in host memory. On a CPU they are views of the arrays' own buffers, which JAX
    # won't let a step overwrite: it copies them then, and so only if training goes on.
    manager.save(step, args=ocp.args.Composite(**{name: ocp.args.PyTreeSave(arrays)}), force=True)


def meet(name: str) -> None:
    """Raises unless every process soon makes the same call. Unlike a collective, it doesn't wait on a busy one."""
    try:
        ocp.multihost.get_barrier_sync_fn()(key=name, timeout_ms=1000 * _MEETING_SECONDS)
    except Exception as error:
        raise TimeoutError("the other processes did not fail at the same point") from error


def _barrier(*, key: str, timeout_ms: int) -> None:
    """Skips the barriers of `is_saving_in_progress`, where a process whose write has failed would wait for minutes."""
    if "ValueHolder" not in key:
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


class _Partial(ocp.path.atomicity.AtomicRenameTemporaryPath):
    """Hidden until it is whole. Orbax's own name starts with the step, like a checkpoint's."""

    @classmethod
    def from_final(cls, final_path: Any, **options: Any) -> "_Partial":
        return cls(final_path.parent / f".{final_path.name}.partial", final_path, **options)


class _Handler(ocp.PyTreeCheckpointHandler):
    """Puts the index beside the arrays, before Orbax's rename makes them a checkpoint."""

    typestr = ocp.PyTreeCheckpointHandler.typestr  # So that Orbax alone can read them.

    def __init__(self, name: str, content: Content) -> None:
        # Orbax must write the very host copies that are digested: one replica's, and no second, pinned one.
        arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        # Weights hardly compress, and trying takes cores from the step.
        super().__init__(use_compression=False, enable_pinned_host_transfer=False, type_handler_registry=types)
        self._name, self._content = name, content

    async def async_save(self, directory: Any, args: Any) -> list[Any]:  # type: ignore[override]
        self._keys = list(args.item)
        writes = await super().async_save(directory, args=args) if self._keys else None
        shards = [own_shards(array) for array in args.item.values()]

        def leave_digests() -> None:
            with ThreadPoolExecutor(4) as pool:
                (directory / f"digests.{jax.process_index()}").write_text(json.dumps([*pool.map(digest, shards)]))

        return [ThreadPoolExecutor(1).submit(leave_digests), *(writes or ())]

    def finalize(self, directory: Any) -> None:
        """Runs in the first process, once all have written."""
        if self._keys:
            super().finalize(directory)
        folder, digests = Path(directory), dict.fromkeys(self._keys, 0)
        for process in range(jax.process_count()):
            for key, part in zip(self._keys, json.loads((folder / f"digests.{process}").read_text()), strict=True):
                digests[key] = (digests[key] + part) % 2**64
            (folder / f"digests.{process}").unlink()
        sync(folder, *(paths := sorted(folder.rglob("*"))))
        files = {f"{self._name}/{p.relative_to(folder).as_posix()}": [p.stat().st_size] for p in paths if p.is_file()}
        write_index(folder.parent, {**self._content, "arrays": self._name, "files": files, "digests": digests})


def read_arrays(folder: Path, content: Content, wanted: dict[str, Stored]) -> dict[str, jax.Array]:
    """Reads and checks these arrays alone. All processes reach one verdict."""
    anywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "devices"), jax.P())
    default = anywhere if jax.process_count() > 1 else jax.sharding.SingleDeviceSharding(jax.devices()[0])
    item = {k: jax.ShapeDtypeStruct(s.shape, s.saved_dtype, sharding=s.sharding or default) for k, s in wanted.items()}
    arguments = ocp.args.PyTreeRestore(item, ocp.checkpoint_utils.construct_restore_args(item), partial_restore=True)
    failure = None
    try:  # A Checkpointer would wait at its end for the process that has met the damage.
        arrays = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder.resolve() / content["arrays"]), args=arguments)
    except Exception as error:
        failure = error.__cause__ or error
        if isinstance(failure, MemoryError | PermissionError | jax.errors.JaxRuntimeError):
            raise
    if exchange([failure is not None])().any():
        reason = str(failure or "another process failed").split(" [")[0]
        raise DamagedCheckpoint(f"checkpoint {folder} is damaged: its arrays can't be read ({reason})") from failure
    # Without x64, JAX has already narrowed a 64-bit array.
    checked = [key for key in content.get("digests", ()) if key in wanted and arrays[key].dtype == item[key].dtype]
    with ThreadPoolExecutor(4) as pool:
        mine = np.array([*pool.map(lambda key: digest(own_shards(_alias(arrays[key]))), checked)], np.uint64)
    rows = exchange(mine.view(np.uint16).tolist())() if checked else mine[None]  # Float32 carries 16 bits exactly.
    for key, found in zip(checked, np.array(rows, np.uint16, order="C").view(np.uint64).sum(0).tolist(), strict=True):
        if found != content["digests"][key]:
            raise DamagedCheckpoint(f"checkpoint {folder} is damaged: {key} has changed since it was written")
    return {key: arrays.pop(key).astype(stored.dtype) for key, stored in wanted.items()}


def _alias(array: jax.Array) -> jax.Array:
    """The same buffers in a new array, since an array keeps its host copy for as long as it lives."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards, dtype=array.dtype)
