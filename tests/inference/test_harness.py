"""lm-eval's tasks on a tiny Llama, against its forward pass in float64. tests/parity compares with lm-eval's `hf`."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import yaml
from lm_eval.api.registry import get_model
from lm_eval.api.task import ConfigurableTask
from scipy.special import log_softmax

from easydel.inference import CompletionOutput, Logprob, RequestOutput, harness
from easydel.inference.harness.generation import sampling_params
from easydel.inference.harness.likelihood import likelihoods
from easydel.inference.harness.tasks import load_tasks
from easydel.inference.loading import open_config
from easydel.inference.programs import Programs
from easydel.infra.elarge_model import load_settings
from easydel.modules import load_model
from tests.inference.tasks import NAMES, rows, write_tasks
from tests.trainers.data.tokenizers import write_tokenizer

ESURGE = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = write_tasks(tmp_path_factory.mktemp("tasks"), 3, new_tokens=5)
    reply = yaml.safe_load((folder / "sums_reply.yaml").read_text())
    others = {
        "unsafe": {"unsafe_code": True},
        "no_column": {"doc_to_text": "{{riddle}}"},
        "no_metric": {"metric_list": [{"metric": "exact_macth"}]},
        "no_function": {"metric_list": [{"metric": "exact_macth", "aggregation": "mean", "higher_is_better": True}]},
        "repeated": {"repeats": 3, "num_fewshot": 0},
    }
    for name, own in others.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(reply | own | {"task": name}))
    (folder / "misspelt.yaml").write_text("group: misspelt\ntask: [sums_last, sums_wrods]")
    return folder


@pytest.fixture(scope="module")
def settings(folder, tasks):
    def made(name=folder, **keys):
        config = {"model": {"name_or_path": str(name)}, "loader": {"dtype": "fp32"}, "esurge": ESURGE, "actions": []}
        return load_settings(config | {"eval": {"include_path": str(tasks), **keys}})

    return made


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setitem(sys.modules, "evaluate", None)  # lm-eval would ask the Hub for an unknown metric.
    with mock.patch("easydel.inference.harness.model.build_engine", side_effect=AssertionError("Weights load")):
        yield


def test_the_command_scores_choices_and_compiles_nothing_that_generates(folder, tasks, logits, tmp_path, capsys):
    argv = [
        str(folder),
        "--tasks",
        "sums_letters",
        "--include-path",
        str(tasks),
        "--limit",
        "2",
        "eval.log_samples=true",
    ]
    with mock.patch.object(Programs, "lower", autospec=True, side_effect=Programs.lower) as lower:
        assert harness.command([*argv, f"esurge={json.dumps(ESURGE)}", "--output", str(tmp_path / "out.json")]) == 0
    assert {call.args[1][0] for call in lower.call_args_list} == {"prefill", "score"}
    report, right = json.loads((tmp_path / "out.json").read_text()), []
    for sample, row in zip(report["samples"]["sums_letters"], rows(2), strict=True):
        scores = log_softmax(logits(list(f"{sample['arguments'][0][0]} ".encode())), -1)
        expected = scores[-2, ord(" ")] + scores[-1, list(b"ABC")]
        np.testing.assert_allclose([score for score, _ in sample["filtered_resps"]], expected, atol=1e-4)
        right.append(expected.argmax() == row["label"])
    assert json.loads(capsys.readouterr().out) == report["results"]
    assert report["results"]["sums_letters"]["acc,none"] == np.mean(right)


@pytest.mark.heavy
def test_a_loaded_model_replies_as_the_eval_section_says_and_stays_usable(settings, folder, logits, tmp_path):
    def replies(task, **keys):
        chosen = settings(log_samples=True, limit=1, max_new_tokens=7, batch_size=1, **keys)
        harness.evaluate(chosen, [task], num_fewshot=0, output_path=tmp_path / "out.json", model=loaded)
        (sample,) = json.loads((tmp_path / "out.json").read_text())["samples"][task]
        return sample["arguments"][0][0], sample["resps"][0]

    loaded = load_model(folder)
    prompt, (reply,) = replies("sums_reply", gen_kwargs={"until": []})
    assert prompt == f"Q: {next(rows(1))['question']}\nA:"
    ids = list(prompt.encode())
    for _ in range(7):
        ids.append(int(logits(ids)[-1].argmax()))
    assert reply == bytes(ids[-7:]).decode(errors="replace")
    assert len(set(replies("repeated", temperature=1.0)[1])) == 3


@pytest.mark.slow
def test_lm_evals_own_command_line_has_the_model(folder, tasks, logits, tmp_path):
    arguments = f"pretrained={folder},max_length=256,esurge.max_num_batched_tokens=32"
    options = ["--tasks", "sums_text", "--include_path", tasks, "--limit", "1", "--output_path", tmp_path / "out.json"]
    command = [
        sys.executable,
        "-m",
        "easydel.inference.harness",
        "run",
        "--model",
        "easydel",
        "--model_args",
        arguments,
    ]
    subprocess.run([*command, *options], check=True)
    ids = [257, *f"{next(rows(1))['question']} ".encode()]
    nats = -log_softmax(logits(ids), -1)[range(len(ids) - 1), ids[1:]].mean()
    (written,) = tmp_path.glob("out_*.json")
    assert json.loads(written.read_text())["results"]["sums_text"]["bits_per_byte,none"] == pytest.approx(
        nats / np.log(2)
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("mine,mgsm_direct", {"sciq", "arc_easy", "arc_challenge", "mgsm_direct_es_spanish_bench", "mgsm_direct_en"}),
        ("sci[pq],arc_eas?", {"sciq", "arc_easy"}),
    ],
)
@pytest.mark.heavy
def test_lm_evals_own_tasks_are_found_and_a_users_task_wins(tmp_path, names, expected):
    def without_data(config):
        return mock.Mock(ConfigurableTask, task_name=config["task"], dataset_path=config["dataset_path"])

    (tmp_path / "mine.yaml").write_text("group: mine\ntask: [{task: sciq, num_fewshot: 1}, ai2_arc]")
    (tmp_path / "sciq.yaml").write_text("task: sciq\ndataset_path: mine")
    with mock.patch("lm_eval.tasks._factory.ConfigurableTask", without_data):
        found = load_tasks(names, str(tmp_path), {})["tasks"]
    assert expected <= found.keys() and found["sciq"].dataset_path == "mine"


def test_a_group_of_the_users_tasks_needs_no_index_of_lm_evals(tasks):
    with mock.patch("easydel.inference.harness.tasks._built_in", side_effect=AssertionError):
        assert list(load_tasks("sums", str(tasks), {})["tasks"]) == NAMES


def test_registering_hides_none_of_lm_evals_models():
    assert get_model("easydel") is harness.EasyDeLLM and get_model("dummy").__name__ == "DummyLM"
    with pytest.raises(ValueError, match=r"no argument 'max_lenght'.*max_length"):
        harness.EasyDeLLM.create_from_arg_string("pretrained=a,max_lenght=3")


def test_choices_share_requests_and_wait_behind_other_contexts():
    def run(prompts, params):
        asked.extend(
            (prompt, one.prompt_logprobs_from, one.last_token_alternatives)
            for prompt, one in zip(prompts, params, strict=True)
        )
        scored = ([*prompt[start:], *others] for prompt, start, others in asked)
        return [RequestOutput([], [], [Logprob(token, -token, {5: 0}) for token in ids]) for ids in scored]

    asked, pairs = [], [([1], [5, 5]), ([1], [5, 6]), ([1], [7]), ([2, 2, 2, 3], [5]), ([1], [5, 5])]
    assert likelihoods(pairs, 3, run) == [(-10, True), (-11, False), (-7, False), (-5, True), (-10, True)]
    assert asked == [((1, 5, 5), 1, [6]), ((2, 2, 3, 5), 3, []), ((1, 7), 1, [])]


def test_the_models_defaults_fill_in_but_never_turn_sampling_on():
    defaults = {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1}
    params = sampling_params({"until": ["", "\n"], "num_beams": 1, "top_p": 0.5, "max_new_tokens": 9}, defaults)
    assert (params.temperature, params.top_p, params.repetition_penalty) == (0, 0.5, 1.1)
    assert (params.stops, params.max_tokens) == (("\n",), 9)


def test_a_system_message_that_the_template_refuses_is_left_out(settings, folder, tmp_path, caplog):
    template = "{{ raise_exception('No system') if messages[0].role == 'system' else messages[0].content }}"
    shutil.copy(folder / "config.json", write_tokenizer(tmp_path, chat_template=template))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
    assert harness.EasyDeLLM(open_config(settings(tmp_path))).apply_chat_template(chat) == "1+1?"
    assert "refuses system messages" in caplog.text


def test_with_thinking_only_what_follows_the_thought_is_the_answer(settings, folder, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    shutil.copy(folder / "config.json", write_tokenizer(tmp_path, chat_template=template))
    lm = harness.EasyDeLLM(open_config(settings(tmp_path, enable_thinking=True, apply_chat_template=True)))
    assert (prompt := lm.apply_chat_template([{"role": "user", "content": "1+1?"}])) == "1+1?<think>"
    reply = CompletionOutput(0, text := "Hm.\n\nOne more.</think>\n\nTwo.\n\nNext", list(text.encode()))
    lm.engine = mock.Mock(max_model_len=512, generate=mock.Mock(return_value=[RequestOutput([], [reply])]))
    assert lm.generate_until([mock.Mock(args=(prompt, {"until": ["\n\n"]}))]) == ["Two."]
    assert not lm.engine.generate.call_args.args[1][0].stops


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (" , ", {}, "No task"),
        ("sums_last", {"include_path": "no/such"}, "no/such is not a folder"),
        ("no/such.yaml", {}, "no task file no/such.yaml"),
        ("no_column", {}, "can't load no_column.*riddle"),
        ("no_metric", {}, "can't load no_metric: its metric_list has a metric that is unknown"),
        ("no_function", {}, "no_function can't run: lm-eval has no metric 'exact_macth'"),
        ("sums_words", {"num_fewshot": 9}, "sums_words can't make a prompt, with num_fewshot 9"),
        ("sums_reply", {"max_new_tokens": 256}, "replies of 256 tokens leave no room"),
        pytest.param("misspelt", {}, "unknown task, 'sums_wrods'.*sums_words", marks=pytest.mark.heavy),
        ("unsafe", {}, "unsafe can't run: it executes what the model writes"),
        ("sums_reply", {"gen_kwargs": "num_beams=4"}, "sums_reply can't run: the engine has no num_beams"),
        ("sums_reply", {"gen_kwargs": {"top_p": 2}}, "top_p must be"),
        ("sums_reply", {"fewshot_as_multiturn": True}, "need eval.apply_chat_template"),
        ("sums_last", {"enable_thinking": True, "apply_chat_template": True}, "no place for eval.enable_thinking"),
        pytest.param("sums_lettres", {}, "no task 'sums_lettres'.*sums_letters", marks=pytest.mark.heavy),
    ],
)
def test_a_mistake_is_told_before_any_weights_load(settings, no_weights, names, keys, message):
    for function in harness.evaluate, harness.check:
        with pytest.raises((ValueError, OSError), match=message):
            function(settings(**keys), names)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({"model_type": "t5"}, {}, "needs log-likelihoods, and a .* can only generate"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, {}, "writes no text"),
        ({"model_type": "llama"}, {"apply_chat_template": True}, "has no chat template"),
    ],
)
def test_a_model_that_cannot_do_the_task_is_told_from_its_config(settings, tmp_path, config, keys, message):
    (write_tokenizer(tmp_path, chat_template=None) / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        harness.check(settings(tmp_path, **keys), ["sums_last"])


def test_a_file_of_the_users_is_not_replaced(settings, no_weights, tmp_path):
    (path := tmp_path / "results.json").write_text('{"results": {}}')
    with pytest.raises(FileExistsError, match="not an earlier output"):
        harness.evaluate(settings(), ["sums_last"], output_path=path)
    assert path.read_text() == '{"results": {}}'
