"""A run compiles its step while the weights load, and then uses that program."""

import threading

import jax
import pytest

from easydel.trainers import train
from easydel.trainers.methods import Method, Terms
from easydel.trainers.step import ahead, assembly
from tests.trainers.scale import runs
from tests.trainers.tiny import chat, config, losses, stopped

PAIRS = [
    {"prompt": chat(f"{n}+{n}", "")["messages"][:1], "chosen": f"{2 * n}", "rejected": "no idea"} for n in range(8)
]
STEPS = {"max_training_steps": 3}


def watch_compiling(monkeypatch):
    """For each training step that gets compiled, whether that was ahead."""
    found, compile = [], jax.stages.Lowered.compile

    def noting(lowered, *options):
        if any(argument.donated for argument in jax.tree.leaves(lowered.args_info)):
            found.append(threading.current_thread() is not threading.main_thread())
        return compile(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", noting)
    monkeypatch.setattr(ahead, "SMALLEST_BYTES", 0)
    return found


@pytest.fixture
def compiled(monkeypatch):
    return watch_compiling(monkeypatch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("rows", "sections"),
    [
        (None, {}),
        slow(None, {"trainer": {"lora": {"rank": 2}, "gradient_accumulation_steps": 2}}),
        slow(None, {"trainer": {"lora": {"rank": 2}}, "quantization": {"model": "nf4", "block_size": 16}}),
        slow(None, {"loader": {"dtype": "fp16"}, "mixture": {"eval_fraction": 0.2}}),
        slow(PAIRS, {"trainer": {"trainer_type": "dpo"}}),
    ],
)
def test_the_step_is_compiled_once_and_trains_alike(tmp_path, llama, compiled, monkeypatch, rows, sections):
    sections = sections | {"trainer": sections.get("trainer", {}) | STEPS}
    early = train(config(tmp_path / "early", llama, rows, **sections))
    assert compiled == [True]
    monkeypatch.setattr(ahead, "SMALLEST_BYTES", 2**40)
    late = train(config(tmp_path / "late", llama, rows, **sections))
    assert compiled == [True, False]
    assert losses(early.folder) == losses(late.folder)


def compiled_by(config):
    found = watch_compiling(pytest.MonkeyPatch())
    train(config)
    return found


@pytest.mark.heavy
def test_on_a_mesh(tmp_path, llama):
    path = runs.write_config(tmp_path, llama, sharding=runs.mesh(dp=2, fsdp=2, tp=2), **STEPS)
    assert runs.on_eight_devices("tests.trainers.test_compiling_ahead", [["compiled_by", path]]) == [[True]]


@pytest.mark.heavy
def test_a_resumed_run_compiles_ahead_and_a_finished_one_nothing(tmp_path, llama, compiled):
    stopped(settings := config(tmp_path, llama, trainer={"max_training_steps": 4}), 1)
    assert [train(settings).step, train(settings).step] == [4, 4]
    assert compiled == [True, True]


@pytest.mark.heavy
def test_a_method_that_cant_be_traced_on_shapes_still_trains(tmp_path, llama, compiled, monkeypatch):
    class Late(Method):
        def terms(self, model, batch, guidance):
            return Terms({"objective": (model(batch["input_ids"]).logits.var() * scale[0], 1.0)})

    def load(*arguments, load=assembly.load_trained_model, **options):
        scale.extend([] if options.get("abstract") else [2.0])
        return load(*arguments, **options)

    scale = []
    monkeypatch.setattr(assembly, "load_trained_model", load)
    assert train(config(tmp_path, llama, trainer=STEPS), method=Late).step == 3
    assert compiled == [False]


def test_another_program_of_the_same_shapes_is_not_mistaken_for_it():
    compiler = ahead.compile_ahead(lambda: jax.jit(lambda x: x * 2).lower(1.0))
    assert [compiler(jax.jit(lambda x, n=n: x * n).lower(1.0))(5.0) for n in (2, 3)] == [10, 15]
