"""`easydel compare`, on stored runs and on small files whose table is worked out by hand."""

import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from easydel.trainers.comparing import charts
from easydel.trainers.comparing.cli import main

STORED = Path(__file__).parents[1] / "released/fixtures/8e7967f"
HOSTILE = '</p></title><script>alert(1)</script><img src=x onerror="y"> [bold]{{ 7*7 }} \x1b[2J\u202e'
SPELT = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())


def write(path, *values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))
    return str(path)


def run(name, lines, model="base", mixture=None, **trainer):
    config = {"model": {"name_or_path": model}, "mixture": mixture, "trainer": {"save_directory": name, **trainer}}
    write(f"{name}/config.json", config | {"format_version": 2})
    write(f"{name}/metrics.jsonl", *lines)
    return name


def scores(path, score, prediction, rows=8, prompt="1+1?"):
    samples = [{"prompt": prompt, "reference": "2", "prediction": prediction}]
    figures = {"rows": rows, "eval_exact_match": score, "eval_wer": score, "classes": {"a": {"f1": 1}}}
    record = {"scores_version": 1, "model": "base", "step": None, "data": "test.jsonl"}
    return write(path, record | {"figures": figures, "samples": samples})


@pytest.fixture(autouse=True)
def compare(tmp_path, monkeypatch, capsys):
    """Gives the table's rows as lists of cells."""
    monkeypatch.chdir(tmp_path)

    def rows(*argv):
        assert main(list(argv)) == 0
        return [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()]

    return rows


def test_two_runs_with_their_last_figures_and_only_the_settings_that_differ(compare):
    first = [
        {"step": 0, "eval_loss": 3},
        *({"step": n, "loss": 1 / n, "tokens_per_second": n**3 * 500} for n in (1, 2, 4)),
    ]
    run("runs/a", [*first, {"step": 4, "eval_loss": 1.5, "eval_accuracy": 0.5}], learning_rate=1e-4, seed=0, lora=None)
    second = [{"step": 2, "loss": None}, {"step": 2, "eval_loss": 1.25, "eval_accuracy": 0.25}]
    run("runs/b", second, learning_rate=3e-5, seed=0, lora={"rank": 8})
    assert [row for row in compare("runs/a", "runs/b") if row[0].strip("─")] == [
        ["a", "b"],
        ["model", "base", "base"],
        ["Held-out"],
        ["loss", "1.5000", "1.2500 *"],
        ["accuracy", "0.5000 *", "0.2500"],
        ["Training"],
        ["steps", "4", "2"],
        ["loss, last logged", "0.2500", "not finite"],
        ["tokens/s, median", "4,000", "-"],
        ["Settings that differ"],
        ["trainer.learning_rate", "0.0001", "3e-05"],
        ["trainer.lora.rank", "unset", "8"],
        ["* is the best of its row."],
    ]


def test_a_classifier_s_classes_take_one_row_in_their_section(compare):
    head = {"id2label": {"0": "x", "1": "y"}, "label2id": {"x": 0, "y": 1}}
    write("b/config.json", {"format_version": 2, "model": {"extra_kwargs": head}, "trainer": {"seed": 2}})
    assert compare(run("a", [], model=None, seed=1), "b")[-3:] == [
        ["Settings that differ"],
        ["model.extra_kwargs.id2label", "unset", '{"0": "x", "1": "y"}'],
        ["trainer.seed", "1", "2"],
    ]


def test_figures_of_other_data_have_no_best(compare):
    for name, loss in (("a", 1.0), ("b", 2.0)):
        run(name, [{"step": 1, "eval_loss": loss}], mixture={"informs": [{"data_files": f"{name}.jsonl"}]})
        scores(f"{name}/scores/test.jsonl.json", loss / 4, "2", rows=int(8 * loss))
    rows = compare("a", "b")
    assert ["loss", "1.0000", "2.0000"] in rows and ["exact_match", "0.2500", "0.5000"] in rows
    assert ["mixture.informs[0].data_files", "a.jsonl", "b.jsonl"] in rows


def test_a_model_before_and_after_with_its_replies_side_by_side(compare):
    scores("before.json", 0.125, "three")
    scores(f"{run('tuned', [{'step': 1, 'loss': 1.0}])}/scores/test.jsonl.json", 0.5, "two")
    write(
        "tuned/samples.jsonl", *({"step": n, "prompt": "Hi", "reply": text} for n, text in enumerate(["Eh", "Hello"]))
    )
    Path("printed.json").write_text(json.dumps({"rows": 8, "eval_exact_match": 0.25}), "utf-16")  # PowerShell's `>`
    rows = compare("before.json", "tuned", "printed.json", "--output", "out/page.html")
    assert ["exact_match", "0.1250", "0.5000 *", "0.2500"] in rows and ["wer", "0.1250 *", "0.5000", "-"] in rows
    texts = " | ".join(Page("out/page.html").texts)
    assert "exact_match | 0.1250 | 0.5000 | +0.3750 | 0.2500 | +0.1250" in texts
    assert "1+1? | before | three | tuned | two | Reference | 2" in texts
    assert "Hi | tuned | Hello | Before training | Eh" in texts


def test_an_embedding_s_rankings_have_a_best_and_a_null_is_not_finite(compare):
    files = (write(f"{n}.json", {"eval_recall_at_10": n / 4, "eval_loss": None}) for n in (1, 2))
    rows = compare(*files)
    assert ["recall_at_10", "0.2500", "0.5000 *"] in rows and ["loss", "not finite", "not finite"] in rows


def test_only_the_reply_of_step_0_is_the_one_before_training(compare):
    replies = [(0, "Hi", ""), (1, "Hi", "Eh"), (1, "Added", "Oh"), (2, "Hi", "Hello"), (2, "Added", "Later")]
    write(f"{run('a', [])}/samples.jsonl", *({"step": n, "prompt": p, "reply": r} for n, p, r in replies))
    compare("a", "-o", "page.html")
    assert Page("page.html").texts[-8:] == ["Hi", "a", "Hello", "Before training", "empty", "Added", "a", "Later"]


def test_scores_that_were_asked_for_otherwise_say_so(compare):
    for name, tokens in (("a.json", 64), ("b.json", None)):
        record = json.loads(Path(scores(name, 0.5, "2")).read_text())
        write(name, record | {"settings": {"eval.max_new_tokens": tokens, "eval.pattern": "x"}})
    assert compare("a.json", "b.json")[-2:] == [
        ["Settings that differ"],
        ["eval.max_new_tokens, for test.jsonl", "64", "unset"],
    ]


def test_lm_evals_report_and_its_printed_results(compare):
    def results(value):
        return {"gsm8k": {"alias": "gsm8k", "sample_len": 4, "own,strict": value, "own_stderr,strict": 0.1}}

    sample = {"doc_id": 0, "doc_hash": "x", "target": 7, "arguments": [["Q:", {}]], "resps": [[" 7"]]}
    report = {
        "results": results(0.5),
        "higher_is_better": {"gsm8k": {"own": False}},
        "samples": {"gsm8k": [sample] * 2},
    }
    write("a.json", report | {"config": {"model_args": "token=hf_secret", "limit": 4}})
    write("b.json", results(0.75))
    write("c.json", report | {"config": {"model_args": "", "limit": 5}})
    rows = compare("a.json", "b.json", "c.json", "-o", "page.html")
    assert ["own, strict", "0.5000 ± 0.1000 *", "0.7500 ± 0.1000", "0.5000 ± 0.1000 *"] in rows
    assert ["eval.limit", "4", "-", "5"] in rows and "hf_secret" not in Path("page.html").read_text("utf-8")
    assert Page("page.html").texts[-7:] == ["Q:", "a", "7", "c", "7", "Reference", "7"]


def test_users_text_stays_text_and_the_page_loads_nothing(compare):
    name = run("<b>&\x1b[31m", [{"step": 1, HOSTILE: 1.0, f"eval_{HOSTILE}": 2.0}], model=HOSTILE, note=HOSTILE)
    scores(f"{name}/scores/x.json", 0.5, HOSTILE + "\ud800", prompt=HOSTILE)
    rows = compare(name, run("plain", []), "--output", "page.html")
    assert ["model", SPELT, "base"] in rows and ["trainer.note", SPELT, "unset"] in rows
    page = Page("page.html")
    assert page.texts.count(SPELT) == 6 and SPELT + "\\ud800" in page.texts and "<b>&\\x1b[31m" in page.texts
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "link", "iframe"}
    assert not [key for _, own in page.tags for key in own if key.startswith(("on", "src"))]
    assert all(own.get("href", "#").startswith("#") for _, own in page.tags)


def test_long_settings_are_shown_where_they_part(compare):
    rows = compare(*(run(name, [], template="x" * 1000 + name + "y" * 1000) for name in "ab"))
    assert ["trainer.template", *(f"…{'x' * 40}{name}{'y' * 259}…" for name in "ab")] in rows


def test_broken_lines_and_files_are_named_and_left_out(compare, caplog):
    Path(run("a", []), "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n[1]\n\xff\n{"step": 2, "lo')
    write("a/scores/notes.json", {"mine": 1})
    assert ["loss, last logged", "2.0000"] in compare("a")
    assert "2 of its lines can't be read and are left out; the first is 2" in caplog.text
    assert "notes.json has no scores" in caplog.text


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["org/model"], "no run folder or file at org/model.*score it first"),
        (["."], "not a run folder"),
        (["a/config.json"], "has no scores"),
        (["a/metrics.jsonl"], "not valid JSON"),
        (["newer.json"], "upgrade"),
        (["a"] * 25, "At most 24"),
        (["a", "-o", "a"], "is a folder"),
        (["a", "-o", "a/config.json"], "not an earlier output"),
        (["a", "-o", "a/config.json/page.html"], "Can't write"),
    ],
)
def test_what_is_refused(argv, message):
    before = Path(run("a", [{"step": 1}, {"step": 2}]), "config.json").read_text()
    write("newer.json", {"scores_version": 2})
    with pytest.raises((ValueError, OSError), match=message):
        main(argv)
    assert Path("a/config.json").read_text() == before


def test_stored_runs_are_compared_without_jax_and_an_earlier_page_is_replaced(compare):
    for name in ("run-full", "run-dpo"):
        shutil.copytree(STORED / name, name, ignore=shutil.ignore_patterns("checkpoints"))
    compare("run-full", "-o", "page.html")
    code = f"import sys; from {main.__module__} import main; main(sys.argv[1:]); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "run-full", "run-dpo", "-o", "page.html"], check=True)
    texts = " | ".join(Page("page.html").texts)
    assert "trainer.trainer_type | sft | dpo" in texts and "run-dpo: 0.6931 at step 1" in texts


def test_where_a_curve_lies():
    (chart,) = charts.charts([{}, {"loss": {0: 4.0, 5: 3.0, 6: float("nan"), 10: 2.0}, "none": {1: float("inf")}}])
    assert [label for _, label in chart.y_ticks] == ["2", "2.5", "3", "3.5", "4"]
    assert [label for _, label in chart.x_ticks] == ["0", "2", "4", "6", "8", "10"]
    assert chart.lines[0][:2] == (1, "M54.0,10.0 239.0,108.0h0M424.0,206.0h0")


def test_an_axis_of_small_values_has_one_notation():
    (chart,) = charts.charts([{"learning_rate": {0: 5e-4, 1: 2e-3}}])
    assert [label for _, label in chart.y_ticks] == ["5e-4", "1e-3", "1.5e-3", "2e-3"]


def test_a_long_curve_keeps_its_spike_in_few_points():
    (chart,) = charts.charts([{"grad_norm": dict.fromkeys(range(1, 20_001), 1.0) | {777: 1e4}}])
    assert [label for _, label in chart.y_ticks] == ["1", "10", "100", "1k", "10k"]
    assert chart.lines[0].path.count(",") == 185 and chart.lines[0].band.count(f",{charts.TOP}.0") == 1


@pytest.mark.parametrize("values", [[0], [-3.0], [1e-320, 2e-320], [1, 1 + 1e-15], [-1e149, 1e149], [1e-140, 1e140]])
def test_any_values_fit_the_frame(values):
    (chart,) = charts.charts([{"loss": dict(enumerate(values))}])
    assert len(dots := chart.lines[0].dots) == len(values) and 3 <= len(chart.y_ticks) <= 7
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y, _ in dots)
