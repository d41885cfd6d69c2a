"""Where a run folder keeps a copy of the weights that it starts from."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from easydel.core.hypergraph import lock_run_folder
from easydel.trainers.run.folder import check_nothing_is_lost
from easydel.trainers.shipping import export_folder
from easydel.trainers.together import meet


@contextlib.contextmanager
def making_copy(copy: Path) -> Iterator[None]:
    """Inside, `copy` may be written, in a run folder that has no checkpoint. All processes enter and leave together."""
    with lock_run_folder(copy.parent):
        check_nothing_is_lost(copy.parent, same_run=False)
        if any(copy.glob("*")) and not (copy / export_folder.MARK).exists():
            raise FileExistsError(f"Training would replace {copy}. Move it, or choose another trainer.save_directory.")
        meet("checked")
        yield
        meet("copied")
