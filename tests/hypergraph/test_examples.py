import re
import runpy
from pathlib import Path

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
