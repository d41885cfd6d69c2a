"""The path from a config to a run folder."""

import json
import math
import shutil
import sys
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from easydel.infra.elarge_model import build_model
from easydel.infra.elarge_model.cli import main
from easydel.kernels._choice import announce
from easydel.modules import load_model
from easydel.trainers import evaluate, export, train
from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML, IM_END, IM_START

HELD_OUT = [tiny.chat(f"{n}+{n}", f"{2 * n}" + "!" * (n % 4)) for n in range(30, 37)]


def logits(model):
    return np.asarray(model(np.arange(20)[None]).logits)


def reply_loss(model, rows):
    """The mean loss on each reply and its end token, one unpacked chat at a time, from whole logits in float64."""
    losses = []
    for row in rows:
        question, answer = (message["content"].encode() for message in row["messages"])
        prompt = [IM_START, *b"user\n", *question, IM_END, *b"\n", IM_START, *b"assistant\n"]
        ids = [*prompt, *answer, IM_END]
        scores = np.asarray(model(np.array([ids + [0] * (48 - len(ids))])).logits[0], np.float64)
        losses += [np.logaddexp.reduce(scores[t - 1]) - scores[t - 1, ids[t]] for t in range(len(prompt), len(ids))]
    return np.mean(losses)


def with_evaluation(folder, model, **trainer):
    config = tiny.config(folder, model, trainer=trainer)
    config["mixture"]["informs"][0]["eval_files"] = tiny.write_rows(folder / "held.jsonl", HELD_OUT)
    return config


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama):
    config = with_evaluation(tmp_path_factory.mktemp("finished"), llama, save_steps=3, evaluation_steps=3)
    return config, train(config)


def test_the_run_folder_holds_what_the_docs_list(finished):
    _, result = finished
    assert {"config.json", "metrics.jsonl", "loss.png", "tensorboard"} <= {
        path.name for path in result.folder.iterdir()
    }
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["3", "6"]
    exported = {path.name for path in (result.folder / "export").iterdir()}
    assert {"config.json", "model.safetensors", "tokenizer.json", "generation_config.json"} <= exported
    lines = tiny.metrics(result.folder)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "learning_rate", "grad_norm", "tokens_per_second"} <= set(lines[0])
    assert [line["step"] for line in tiny.metrics(result.folder, "eval_loss")] == [0, 3, 6]
    saved = json.loads((result.folder / "config.json").read_text())
    assert saved["trainer"]["learning_rate"] == 3e-3
    assert saved["versions"]["jax"] == jax.__version__


def test_held_out_loss_counts_each_reply_token_once(finished, llama):
    _, result = finished
    before, _, after = tiny.metrics(result.folder, "eval_loss")
    assert before["eval_loss"] == pytest.approx(reply_loss(load_model(llama), HELD_OUT), abs=1e-5)
    assert after["eval_loss"] == pytest.approx(reply_loss(load_model(result.folder / "export"), HELD_OUT), abs=1e-5)
    assert after["eval_perplexity"] == pytest.approx(math.exp(after["eval_loss"]), rel=1e-5)
    assert after["eval_loss"] < before["eval_loss"]


def test_evaluate_takes_the_newest_checkpoint_or_else_the_model(finished, tmp_path, capsys):
    config, result = finished
    before, _, after = tiny.metrics(result.folder, "eval_loss")
    assert main(["eval", str(result.folder / "config.json")]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(after)
    unused = config | {"trainer": config["trainer"] | {"save_directory": str(tmp_path / "none")}}
    assert evaluate(unused) == pytest.approx(before)
    assert not (tmp_path / "none").exists()


def test_any_checkpoint_exports(finished, tmp_path):
    _, result = finished
    earlier = load_model(export(result.folder, tmp_path / "earlier", checkpoint=3))
    assert reply_loss(earlier, HELD_OUT) == pytest.approx(tiny.metrics(result.folder, "eval_loss")[1]["eval_loss"])
    assert main(["export", str(result.folder / "checkpoints" / "6"), str(tmp_path / "last")]) == 0
    np.testing.assert_array_equal(logits(load_model(tmp_path / "last")), logits(result.model))
    with pytest.raises(FileNotFoundError, match="no checkpoint 4; it has 3, 6"):
        export(result.folder, tmp_path / "none", checkpoint=4)
    with pytest.raises(ValueError, match="would replace the run's own config"):
        export(result.folder, result.folder)


def test_a_longer_run_goes_on_where_the_shorter_ended(finished, tmp_path, llama):
    train(with_evaluation(tmp_path, llama, max_training_steps=4))
    result = train(with_evaluation(tmp_path, llama))
    assert tiny.losses(result.folder) == tiny.losses(finished[1].folder)
    np.testing.assert_array_equal(logits(result.model), logits(finished[1].model))


def test_a_finished_run_is_left_as_it_is_and_its_own_config_resumes_it(finished):
    _, result = finished
    before = (result.folder / "metrics.jsonl").read_bytes()
    assert train(result.folder / "config.json").evaluation == result.evaluation
    assert (result.folder / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer": {"learning_rate": 1e-4}}, "trainer.learning_rate was 0.003 and is now 0.0001"),
        ({"trainer": {"optimizer": "lion"}}, "trainer.optimizer"),
        ({"trainer": {"max_training_steps": 2}}, "has reached step 6"),
        ({"rows": tiny.chats(20)}, "rows.jsonl was 24 rows with 24 kept and is now 20 rows with 20 kept"),
        ({"loader": {"dtype": "bf16"}}, "loader.dtype"),
    ],
)
def test_a_changed_run_is_refused_by_name(finished, tmp_path, llama, change, named):
    shutil.copytree(finished[1].folder, tmp_path / "run")
    with pytest.raises(ValueError, match=named):
        train(tiny.config(tmp_path, llama, **change))
    assert (tmp_path / "run/config.json").read_bytes() == (finished[1].folder / "config.json").read_bytes()


def test_other_weights_are_refused_and_a_moved_model_is_not(finished, tmp_path, llama):
    shutil.copytree(finished[1].folder, tmp_path / "run")
    other = tiny.config(tmp_path, tiny.write_model(tmp_path / "other", seed=1))
    with pytest.raises(ValueError, match=r"model\.name_or_path, .*other, holds other weights"):
        train(other)
    with pytest.raises(ValueError, match="another model"):
        evaluate(other)
    assert train(with_evaluation(tmp_path, shutil.copytree(llama, tmp_path / "moved"))).step == 6


def test_rows_of_1_and_9_targets_give_one_update_as_a_batch_or_as_micro_batches(tmp_path, llama):
    rows = [tiny.chat("a", ""), tiny.chat("b", "12345678")]
    results = [
        train(
            tiny.config(
                tmp_path / str(size),
                llama,
                rows,
                mixture={"pack_tokens": False},
                trainer={"total_batch_size": size, "gradient_accumulation_steps": 2 // size, "max_training_steps": 2},
            )
        )
        for size in (1, 2)
    ]
    split, whole = (tiny.metrics(result.folder) for result in results)
    assert whole[0]["loss"] == pytest.approx(reply_loss(load_model(llama), rows), abs=1e-5)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in split] == pytest.approx([line[key] for line in whole], rel=1e-5)


def test_a_stalled_run_stops_and_keeps_its_best_checkpoint(tmp_path, llama):
    # Held-out loss falls, so asking for a high one makes step 0 the best and every later evaluation a miss.
    settings = {"evaluation_steps": 1, "early_stopping_patience": 2, "keep_best": True, "greater_is_better": True}
    config = with_evaluation(tmp_path, llama, **settings)
    assert train(config).step == 2
    assert train(config).step == 2
    best = load_model(export(tmp_path / "run", tmp_path / "best", checkpoint="best"))
    np.testing.assert_array_equal(logits(best), logits(load_model(llama)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name_or_path=./no/such/model", "no/such/model"),
        ("mixture.informs=[{data_files: nowhere.jsonl}]", "nowhere.jsonl"),
        ("trainer.save_directory={tmp}/rows.jsonl/run", "trainer.save_directory: can't write"),
        ("trainer.save_directory={model}", "is not a run folder"),
        ("trainer.keep_best=true", "trainer.keep_best: needs held-out rows"),
        ("trainer.metric_for_best_model=speed", "this method has eval_loss, eval_perplexity"),
        ("trainer.lora.target_modules=[q_prj]", "q_prj"),
        ("trainer={sample_prompts: a, sample_system_prompt: Refuse.}", "no system role"),
        ("platform.platform=pallas", "TPU"),
        ("platform.backend=tt", "Tenstorrent"),
        ("base_config.values.attn_mechanism=cuda_flash_attn2", "needs a GPU"),
        ("trainer.optimizer=quad", "needs the eformer package"),
    ],
)
def test_mistakes_are_reported_before_weights_load(tmp_path, llama, capsys, monkeypatch, override, message):
    # Loading this model's weights would fail with another message.
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    refusal = "{% if messages[0].content == 'Refuse.' %}{{ raise_exception('no system role') }}{% endif %}"
    (model / "chat_template.jinja").write_text(refusal + CHATML)
    monkeypatch.setitem(sys.modules, "eformer", None)
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, model)))
    override = override.replace("{tmp}", str(tmp_path)).replace("{model}", str(model))
    assert main(["train", str(tmp_path / "run.json"), override]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_run_carries_out_the_actions_and_generate_streams_the_same_reply(tmp_path, llama, capsys):
    settings = {"sample_prompts": ["3+3"], "sample_system_prompt": "Add.", "sample_max_new_tokens": 6}
    config = with_evaluation(tmp_path, llama, **settings) | {"actions": ["validate", "train", "eval", "export"]}
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["run", str(tmp_path / "run.json")]) == 0
    printed = capsys.readouterr().out
    assert "24 rows: 24 kept" in printed
    assert "Held-out before training: loss" in printed
    figures = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert figures == pytest.approx(tiny.metrics(tmp_path / "run", "eval_loss")[-1])

    arguments = ["--prompt", "3+3", "--system", "Add.", "--max-new-tokens", "6", "--temperature", "0"]
    assert main(["generate", str(tmp_path / "run"), *arguments]) == 0
    assert f"Reply after training: {capsys.readouterr().out.strip()}\n" in printed

    assert main(["train", str(tmp_path / "run.json"), "trainer.sample_system_prompt=Guess."]) == 0


def test_profile_leaves_a_trace_and_wandb_gets_the_steps(tmp_path, llama, monkeypatch):
    monkeypatch.setattr("easydel.core.hypergraph.tracking.logbook.WeightsAndBiases", start := Mock())
    trainer = {"max_training_steps": 2, "use_wandb": True, "wandb_project": "demo"}
    result = train(tiny.config(tmp_path, llama, trainer=trainer), profile=True)
    assert start.call_args.args[0]["project"] == "demo"
    assert [call.args[0]["loss"] for call in start.return_value.log.call_args_list] == tiny.losses(result.folder)
    assert [path.stat().st_size > 0 for path in result.folder.glob("profile/**/*.xplane.pb")] == [True]


def test_the_configs_attention_mechanism_reaches_the_kernel(tmp_path, llama, caplog):
    announce.cache_clear()
    with caplog.at_level("INFO", "easydel.kernels"):
        model = build_model(tiny.config(tmp_path, llama, base_config={"values": {"attn_mechanism": "blockwise"}}))
        jax.eval_shape(model, np.ones((1, 19), int))  # So short that `auto` takes the plain kernel.
    assert [line for line in caplog.messages if line.startswith("attention")] == ["attention: blockwise kernel on cpu"]


@pytest.mark.slow
def test_a_longer_run_stretches_its_schedule_with_a_warning(tmp_path, llama, caplog):
    train(tiny.config(tmp_path, llama, trainer={"scheduler": "linear", "max_training_steps": 2}))
    train(tiny.config(tmp_path, llama, trainer={"scheduler": "linear", "max_training_steps": 4}))
    assert "stretched to end at step 4" in caplog.text
    rates = [line["learning_rate"] for line in tiny.metrics(tmp_path / "run")]
    assert rates == pytest.approx([3e-3, 1.5e-3, 1.5e-3, 0.75e-3])


@pytest.mark.parametrize(
    ("dtype", "weights"), [("bf16", "bf16"), ("fp16", "fp32"), pytest.param("fp16", "fp16", marks=pytest.mark.slow)]
)
def test_half_precision_follows_the_float32_curve(finished, tmp_path, llama, dtype, weights):
    result = train(tiny.config(tmp_path, llama, loader={"dtype": dtype, "param_dtype": weights}))
    assert tiny.losses(result.folder) == pytest.approx(tiny.losses(finished[1].folder), abs=0.02)
