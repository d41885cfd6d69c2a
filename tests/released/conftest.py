import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path for path in (Path(__file__).parent / "fixtures").iterdir() if path.is_dir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """What `store.py` kept of a release. Add a folder for each release, and never rewrite an old one."""
    return request.param


@pytest.fixture
def working_copy(release, tmp_path, monkeypatch):
    """Works in a copy of it, with its plug-in installed."""
    from easydel.infra.factory import registry

    monkeypatch.chdir(shutil.copytree(release, tmp_path / "stored"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(release / "plugin")
    # The registry lists entry points once in a process, and keeps what they register.
    monkeypatch.delitem(vars(registry), "_entry_points", raising=False)
    yield
    vars(registry).pop("_entry_points", None)
