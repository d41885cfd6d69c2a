"""The commands of docs/scoring.md, run as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
GSM8K, TICKETS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "scoring.md").read_text(), re.DOTALL)

pytestmark = pytest.mark.slow


def run(script, folder):
    """The figures that its commands print."""
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"rows"')]


@pytest.mark.skipif("GSM8K" not in os.environ, reason="set GSM8K to the path of its test.jsonl")
def test_fine_tuning_on_gsm8k_helps(tmp_path):
    (tmp_path / "gsm8k-test.jsonl").symlink_to(Path(os.environ["GSM8K"]).resolve())
    before, after = run(GSM8K, tmp_path)
    assert before["rows"] == after["rows"] == 16 and after["eval_loss"] < before["eval_loss"]
    page = (tmp_path / "gsm8k.html").read_text()
    assert "####" in page and f'<span class="best">{after["eval_loss"]:.4f}</span>' in page


def test_distilbert_learns_the_tickets(tmp_path):
    (figures,) = run(TICKETS, tmp_path)
    lines = list(map(json.loads, (tmp_path / "tickets.jsonl").read_text().splitlines()))
    assert sum(line["prediction"] == line["team"] for line in lines) / 18 == figures["eval_accuracy"] > 2 / 3
