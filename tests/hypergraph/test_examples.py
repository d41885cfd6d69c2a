import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / "hypergraph" / name))["main"]


def test_digits():
    assert example("digits.py")() > 0.95


def test_two_tasks_share_a_trunk():
    results = example("shared_trunk.py")()
    assert results["eval_accuracy"] > 0.9
    assert results["eval_ink_loss"] < 0.1  # The target has variance 1.


def test_the_manuals_snippets_run(tmp_path, monkeypatch, no_plot):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "hypergraph.md").read_text(), re.DOTALL)
    namespace = {}
    for number, snippet in enumerate(snippets):
        (path := tmp_path / f"snippet_{number}.py").write_text(snippet)
        namespace = runpy.run_path(str(path), namespace)
    assert len(snippets) >= 3 and (tmp_path / "out" / "metrics.jsonl").exists()


def test_the_tutorial_learns_goes_on_and_refuses_a_change(tmp_path, monkeypatch, no_plot):
    def run(script):
        (path := tmp_path / "script.py").write_text(script)
        return runpy.run_path(str(path))["validate"].results

    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "hypergraph-tutorial.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert run(script)["eval_close"] > 0.9
    script = script.replace("steps=600", "steps=1000")
    assert run(script)["step"] == 1000
    for old, new in ("batch_size=32", "batch_size=16"), ("optax.adam", "optax.sgd"):
        with pytest.raises(ValueError, match="the run has changed"):
            run(script.replace(old, new))
