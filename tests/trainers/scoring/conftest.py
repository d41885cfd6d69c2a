import json
from types import SimpleNamespace

import pytest

from easydel.infra.elarge_model.cli import main


@pytest.fixture
def easydel(capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.syspath_prepend(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, figures=out.startswith("{") and json.loads(out))

    return run
