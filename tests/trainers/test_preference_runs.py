"""Runs of the preference methods: their stored curves, and that packing changes no step."""

import numpy as np
import pytest

from easydel.infra.elarge_model import load_settings
from easydel.modules import load_model
from easydel.trainers import train
from easydel.trainers.data.batching.packed_pairs import Packing
from easydel.trainers.methods.dpo import DPO
from easydel.trainers.methods.pairs import packing_of
from easydel.trainers.preparation import prepare
from tests.trainers import tiny
from tests.trainers.data.tokenizers import CHATML, write_tokenizer


def pair(prompt, chosen, rejected):
    roles = {"prompt": ("user", prompt), "chosen": ("assistant", chosen), "rejected": ("assistant", rejected)}
    return {name: [{"role": role, "content": text}] for name, (role, text) in roles.items()}


ROWS = [pair(f"{n}+{n}", f"{2 * n}" + "!" * (n % 3), "no" * (1 + n % 2)) for n in range(8)]
UNPAIRED = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(ROWS)]
TRAINER = {"learning_rate": 3e-3, "weight_decay": 0, "clip_grad": 1, "shuffle_train_dataset": False}
# These are TRL's, as tests/parity/trainers/test_preference_losses.py checks.
CURVES = {
    "dpo": ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.2]}, [1.801456, 1.719763, 1.643812, 1.613431]),
    "cpo": ({"loss_type": "simpo", "beta": 2.0}, [6.543969, 6.148459, 5.713834, 5.595963]),
    "orpo": ({}, [5.614665, 5.471227, 5.304831, 5.17801]),
    "kto": ({}, [0.5, 0.493624, 0.500286, 0.486865]),
    "reward": ({}, [0.692572, 0.64734, 0.553989, 0.44802]),
}


def write_model(folder, name):
    """With nothing after the end of a turn, TRL's completions and our targets are the same tokens."""
    head = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1} if name == "reward" else {}
    tiny.write_model(folder, **head)
    return write_tokenizer(folder, chat_template=CHATML.replace("<|im_end|>\n", "<|im_end|>"))


@pytest.mark.parametrize(
    "name", ["cpo", *(pytest.param(name, marks=pytest.mark.heavy) for name in CURVES if name != "cpo")]
)
def test_a_run_follows_its_stored_curve(tmp_path, name):
    own, expected = CURVES[name]
    trainer = TRAINER | own | {"trainer_type": name, "max_training_steps": len(expected)}
    model = write_model(tmp_path / "model", name)
    history = train(tiny.config(tmp_path, model, UNPAIRED if name == "kto" else ROWS, trainer=trainer)).history
    assert [line["loss"] for line in history] == pytest.approx(expected, abs=1e-4)
    assert {"chosen_reward", "rejected_reward"} <= history[0].keys()
    assert name == "reward" or max(history[0]["chosen_logprob"], history[0]["rejected_logprob"]) < 0


def uneven(count):
    sizes = np.random.default_rng(0).integers(1, 60, (count, 3))
    return [pair(*(letter * size for letter, size in zip("pcr", row, strict=True))) for row in sizes.tolist()]


@pytest.mark.parametrize(("name", "streaming"), [("dpo", False), ("kto", False), ("dpo", True)])
def test_packed_steps_hold_the_same_tokens_in_few_shapes_on_every_process(tmp_path, llama, name, streaming):
    trainer = {"trainer_type": name, "max_length": 192}
    split = prepare(
        load_settings(tiny.config(tmp_path, llama, uneven(70), trainer=trainer, mixture={"streaming": streaming}))
    ).data.train
    packed, shapes = split.packed(Packing(2, apart=name == "kto")), []
    for epoch in range(2):
        halves = [packed.batches(epoch, 8, 2, (index, 2)) for index in range(2)]
        for plain, *shares in zip(split.batches(epoch, 8, 2), *halves, strict=True):
            batch = {key: np.concatenate([share[key] for share in shares]) for key in shares[0]}
            real = batch["segment_ids"] > 0
            for key in ("input_ids", "targets"):
                assert batch[key][real].tolist() == plain[key][plain["segment_ids"] > 0].tolist()
            shapes.append((real.shape, batch.get("distinct", real).shape))
            for share in shares if "source" in batch else ():
                for side in (0, 1) if name == "kto" else (slice(None),):
                    ids, source, segments = (
                        share[key][:, side].ravel() for key in ("input_ids", "source", "segment_ids")
                    )
                    assert (ids[share["distinct"][0, side]][source] == ids)[segments > 0].all()
    assert shapes[::2] == shapes[1::2] and len(set(shapes)) <= 6
    computed, positions = (sum(np.prod(shape[index]) for shape in shapes) for index in (1, 0))
    assert computed < 0.8 * positions


def test_older_runs_and_subclasses_get_plain_batches(tmp_path, llama):
    class Own(DPO):
        def terms(self, model, batch, guidance):
            raise NotImplementedError

    class Swapping(DPO):
        def add_host_nodes(self, graph, job):
            raise NotImplementedError

    def packing(method=DPO, **mixture):
        settings = load_settings(tiny.config(tmp_path, llama, trainer={"trainer_type": "dpo"}, mixture=mixture))
        return packing_of(settings, method(settings.trainer, "pairs"), load_model(llama, abstract=True))

    assert packing() == packing(pack_tokens=True) == Packing(1, False)
    assert packing(rules=2) is packing(pack_tokens=False) is packing(Own) is packing(Swapping) is None
    with pytest.raises(ValueError, match=r"mixture\.pack_tokens: .* can't be packed"):
        packing(Own, pack_tokens=True)
    assert Own(None).metrics == ("accuracy", "margin")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_packing_changes_no_figure_of_an_expert_model(tmp_path, name):
    model = tiny.write_model(tmp_path / "model", model_type="mixtral", architectures=None, num_local_experts=4)
    trainer = {"trainer_type": name, "max_training_steps": 3, "max_length": 192, "total_batch_size": 4}
    trainer |= {"gradient_accumulation_steps": 2, "router_aux_loss_coef": 0.1, "learning_rate": 1e-3}

    def figures(packs):
        mixture = {"pack_tokens": packs, "eval_fraction": 3}
        history = train(tiny.config(tmp_path / str(packs), model, uneven(21), trainer=trainer, mixture=mixture)).history
        # A tie, at the first step, is one only to the last bit.
        return [
            {key: value for key, value in line.items() if "second" not in key and "accuracy" not in key}
            for line in history
        ]

    for packed, plain in zip(figures(True), figures(False), strict=True):
        assert packed == pytest.approx(plain, abs=1e-4, rel=1e-5)


@pytest.mark.slow
def test_a_watched_figure_that_no_held_out_row_gives_is_a_warning(tmp_path, llama, caplog):
    trainer = {"trainer_type": "kto", "max_training_steps": 1, "metric_for_best_model": "rejected_reward"}
    config = tiny.config(tmp_path, llama, UNPAIRED, trainer=trainer)
    config["mixture"]["informs"][0]["eval_files"] = tiny.write_rows(tmp_path / "good.jsonl", UNPAIRED[1:3])
    assert train(config).step == 1 and "No held-out row gives eval_rejected_reward" in caplog.text
