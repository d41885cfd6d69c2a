"""The example notebook in a real kernel, and docs/python.md, on the real model."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
import transformers
from nbclient import NotebookClient

from easydel.infra.elarge_model.cli import main
from tests.trainers import tiny

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_the_notebook_teaches_the_real_model(tmp_path):
    shutil.copy(EXAMPLES / "chats.jsonl", tmp_path)
    notebook = nbformat.read(EXAMPLES / "own_loss.ipynb", as_version=4)
    _, loss, training, plot, _, chat = (cell for cell in notebook.cells if cell.cell_type == "code")
    summary = 'import json; print(json.dumps([scores, result.stopped_by, result.evaluation["eval_cross_entropy"]]))'
    # The run knows a class by its cell's code, so it notices an edit.
    edited = loss.source.replace("(focal.sum(), count)", "(2 * focal.sum(), count)") + "\n" + training.source
    refused = nbformat.v4.new_code_cell(edited, metadata={"tags": ["raises-exception"]})
    notebook.cells += [figures := nbformat.v4.new_code_cell(summary), refused]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    scores, stopped_by, cross_entropy = json.loads(figures.outputs[0].text)
    assert stopped_by == "GoodEnough.on_evaluate" and cross_entropy < 0.3
    assert scores["after"]["eval_loss"] == pytest.approx(cross_entropy, abs=1e-3)
    assert scores["before"]["eval_salty"] == 0 and scores["after"]["eval_salty"] > 0.8
    assert any("image/png" in output.get("data", ()) for output in plot.outputs)
    export, question = tmp_path / "runs/notebook/export", [{"role": "user", "content": "Who wrote Hamlet?"}]
    peer = transformers.pipeline("text-generation", str(export), dtype="float32", device="cpu")
    reply = peer(question, max_new_tokens=32, do_sample=False)[0]["generated_text"][-1]["content"]
    assert chat.outputs[-1].text.strip() == reply and reply.startswith("Ahoy")
    assert "method.terms was 'code " in refused.outputs[-1].evalue


@pytest.mark.slow
def test_the_manual_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    names = {"__name__": "__main__"}
    for snippet in re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "docs/python.md").read_text(), re.DOTALL):
        exec(snippet, names)
    first, *_, last = names["result"].history
    assert last["eval_loss"] < first["eval_loss"]

    # lm-eval scores what was trained: in memory, and through `easydel run` from its export.
    rows = [{"question": f"What is {n} plus 2?", "choices": ["Ahoy!", "Hello!"], "gold": 0} for n in range(4)]
    files = {"data_files": {"test": tiny.write_rows(tmp_path / "hail.jsonl", rows)}}
    task = {"task": "hail", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "Ahoy!"}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/hail.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "perplexity"}]}))
    elm = names["elm"].set_eval(include_path="tasks", apply_chat_template=True)
    trained = elm.eval(["hail"])["hail"]["perplexity,none"]
    evaluations = [{"eval": {"tasks": "hail", "output_path": f"{when}.json"}} for when in ("before", "after")]
    elm.update_config({"actions": [evaluations[0], "train", evaluations[1]]}).to_yaml("run.yaml")
    assert main(["run", "run.yaml"]) == 0
    before, after = (json.loads(Path(f"{when}.json").read_text())["results"]["hail"] for when in ("before", "after"))
    assert trained == pytest.approx(after["perplexity,none"], rel=1e-3) and trained < before["perplexity,none"] / 2
