from pathlib import Path
from types import SimpleNamespace

import pytest

from easydel.infra.elarge_model import builders
from easydel.infra.elarge_model.cli import main
from easydel.infra.factory import Registry


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def install(write, monkeypatch):
    """Leaves the record that an installer would, in the working folder."""

    def install(name, entry_points):
        write(f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        groups = [[f"[{group}]", *map(" = ".join, points.items())] for group, points in entry_points.items()]
        write(f"{name}-1.dist-info/entry_points.txt", "\n".join(line for group in groups for line in group))
        monkeypatch.syspath_prepend(Path.cwd())

    return install


@pytest.fixture
def easydel(capsys):
    def run(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def registry(monkeypatch):
    """An empty registry, as when no model package is installed."""
    monkeypatch.setattr(builders, "registry", Registry())
    return builders.registry
