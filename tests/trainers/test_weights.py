"""What a run trains: frozen weights, new tokens, and NEFTune's noise."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel.infra.base_module.dropout import drawing_from
from easydel.infra.base_module.frozen import freeze, stop_frozen_gradients
from easydel.infra.base_module.hf.table import entries
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import load_settings
from easydel.infra.etils.notices import warn_once
from easydel.modules import load_model, lora
from easydel.modules.layers.noise import EmbeddingNoise
from easydel.trainers import export, score, train
from easydel.trainers.plan.estimate import estimate
from easydel.trainers.preparation import prepare
from easydel.trainers.step.models import load_trained_model, trained_count
from tests.models import adapters
from tests.trainers import tiny
from tests.trainers.data.tokenizers import IM_END, VOCAB_SIZE, write_tokenizer
from tests.trainers.test_methods import pairs

TABLE, LAYER = VOCAB_SIZE * 32, 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64 + 2 * 32
ALL = 2 * TABLE + 2 * LAYER + 32
NEW = {"special_tokens": {"additional_special_tokens": ["<a>"], "eos_token": "<end>", "pad_token": "<pad>"}}


def declared(tmp_path, llama, **sections):
    return load_trained_model(load_settings(tiny.config(tmp_path, llama, **sections)), abstract=True)


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ({"frozen_parameters": "embed"}, ALL - TABLE),
        ({"frozen_parameters": [r"layers\.0\.", "lm_head"]}, ALL - LAYER - TABLE),
        ({"frozen_parameters": r"^(?!model\.layers\.1)"}, LAYER),
        ({"frozen_parameters": ["0.mlp", "1.mlp"]}, ALL - 6 * 32 * 64),
        ({"frozen_parameters": "layers.0", "lora": {"rank": 2, "target_modules": ["q_proj"]}}, 2 * 2 * 32),
        ({"lora": {"rank": 2, "target_modules": ["q_proj", "k_proj"], "modules_to_save": ["k_proj"]}}, 256 + 1024),
    ],
)
def test_the_count_of_trained_values(trainer, expected, llama, tmp_path):
    assert trained_count(declared(tmp_path, llama, trainer=trainer), text_only=True) == expected


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"trainer": {"frozen_parameters": "layers.2"}}, r"matches no weight.*model\.layers\.N\.self_attn"),
        ({"trainer": {"frozen_parameters": ""}}, "matches no weight"),
        ({"trainer": {"frozen_parameters": "weight"}}, "leaves nothing to train"),
        (
            {"trainer": {"frozen_parameters": "lm_head"}, "model": {"extra_kwargs": {"tie_word_embeddings": True}}},
            "no lm_head.weight apart from model.embed_tokens.weight",
        ),
        ({"trainer": {"lora": {"modules_to_save": ["embed"]}}}, "names no module; this model has .*embed_tokens"),
        ({"trainer": {"lora": {"modules_to_save": ["layers.1.mlp"]}}}, "in every layer or in none"),
        ({"trainer": {"lora": {"modules_to_save": ["layers"]}}}, "leaves LoRA none to adapt"),
        ({"trainer": {"lora": {"modules_to_save": ["mlp"]}}, "quantization": {"model": "int8"}}, "is quantized"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(sections, message, llama, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepare(load_settings(tiny.config(tmp_path, llama, **sections)))


def test_a_number_in_a_pattern_is_matched_whole_and_a_later_call_thaws(llama):
    model = load_model(llama, abstract=True, num_hidden_layers=12)
    freeze(model, ["layers.1"])
    assert trained_count(model, True) == ALL + 9 * LAYER
    freeze(model, [])
    assert trained_count(model, True) == ALL + 10 * LAYER


@pytest.mark.heavy
def test_one_frozen_expert_alone_loses_its_gradient():
    model = adapters.tiny("mixtral", config={"num_local_experts": 4})
    freeze(model, [r"layers\.1\..*experts\.2\.w2"])

    def loss(model):
        stop_frozen_gradients(model)
        return model(adapters.IDS).logits.var()

    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    gradient = nnx.merge(graph, jax.jit(jax.grad(lambda w: loss(nnx.merge(graph, w, rest, copy=True))))(weights), rest)
    still = [name for e in entries(gradient) for at, name in e.tensors() if not np.asarray(e.variable[...])[at].any()]
    assert still == ["model.layers.1.block_sparse_moe.experts.2.w2.weight"]


@pytest.mark.parametrize(
    ("trainer", "loader"),
    [
        pytest.param({}, {}, marks=pytest.mark.heavy),
        pytest.param({"optimizer": "adamw_8bit"}, {"param_dtype": "bf16"}, marks=pytest.mark.slow),
        pytest.param({"optimizer": "muon", "gradient_accumulation_steps": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"lora": {"rank": 2, "modules_to_save": ["norm", "lm_head"]}}, {}, marks=pytest.mark.slow),
    ],
)
def test_frozen_values_stay_and_a_noisy_run_resumes_exactly(trainer, loader, llama, tmp_path):
    frozen = ("model.layers.0.", "model.norm", "model.embed_tokens")
    trainer = trainer | {"frozen_parameters": list(frozen), "weight_decay": 0.5, "neftune_noise_alpha": 5}
    whole, broken = (tiny.config(tmp_path / name, llama, trainer=trainer, loader=loader) for name in "ab")
    tiny.stopped(broken, 2)
    whole, broken = train(whole).folder, train(broken).folder
    assert tiny.losses(whole) == tiny.losses(broken)
    folders = llama, whole / "export", export(broken, tmp_path / "again")
    before, after, again = (load_file(folder / "model.safetensors") for folder in folders)
    for name, values in after.items():
        assert values.tobytes() == again[name].tobytes()
        stays = name.startswith(frozen) or ("lora" in trainer and "layernorm" in name)
        assert (values.tobytes() == before[name].astype(values.dtype).tobytes()) == stays, name


@pytest.mark.slow
def test_a_plan_counts_what_is_trained(llama, tmp_path):
    trainer = {"frozen_parameters": ["layers.0", "embed"], "neftune_noise_alpha": 5}
    plan = estimate(load_settings(tiny.config(tmp_path, llama, trainer=trainer, model={"special_tokens": ["<a>"]})))
    assert (plan.parameters, plan.trained_parameters) == (ALL + 64, ALL + 32 - LAYER - TABLE)
    assert plan.bytes_by_kind["frozen weights"] == 4 * (TABLE + 32)
    trainer = {"lora": {"rank": 2, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}}
    plan = estimate(load_settings(tiny.config(tmp_path, llama, trainer=trainer)))
    assert (plan.parameters, plan.trained_parameters) == (ALL + 256, TABLE + 256)


def test_noise_follows_the_length_of_each_document():
    noise, segments = EmbeddingNoise(8.0), np.array([[1] * 4 + [2] * 16 + [0] * 3])
    ids, zeros = np.where(np.arange(23) == 10, -1, 1)[None], np.zeros((1, 23, 1024), np.float32)
    with drawing_from(jax.random.key(0)):
        assert not noise.added_to(zeros, segments, ids).any()
        noise.deterministic = False
        added = np.asarray(jax.jit(noise.added_to)(zeros, segments, ids))[0]
    bounds = np.array([8 / 64] * 4 + [8 / 128] * 6 + [0] + [8 / 128] * 9 + [0] * 3)
    np.testing.assert_allclose([added.max(1), -added.min(1)], [bounds, bounds], rtol=0.02)


@pytest.mark.slow
def test_noise_changes_the_training_loss_alone(llama, tmp_path):
    def run(alpha):
        trainer = {"learning_rate": 0, "max_training_steps": 1, "neftune_noise_alpha": alpha}
        return train(tiny.config(tmp_path / str(alpha), llama, trainer=trainer, mixture={"eval_fraction": 4}))

    plain, noisy = run(0), run(5)
    assert abs(tiny.losses(plain.folder)[0] - tiny.losses(noisy.folder)[0]) > 1e-4
    assert len({tiny.metrics(one.folder, "eval_loss")[-1]["eval_loss"] for one in (plain, noisy)}) == 1
    np.testing.assert_array_equal(adapters.logits(plain.model), adapters.logits(noisy.model))


def test_special_tokens_get_ids_and_roles_that_are_saved(tmp_path):
    base = write_tokenizer(tmp_path / "base", additional_special_tokens=["<|im_start|>"])
    (base / "config.json").write_text(json.dumps(tiny.LLAMA))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>", "unk_token": "<|pad|>"}))
    made = Tokenizer.from_pretrained(base, **NEW)
    made.save_pretrained(tmp_path / "saved")
    assert made.new_ids == [260, 261, 262] and made.cache_key != Tokenizer.from_pretrained(base).cache_key
    for tokenizer in made, Tokenizer.from_pretrained(tmp_path / "saved"):
        assert tokenizer.encode("x<a><end>") == [120, 262, 260] and tokenizer.decode([120, 262]) == "x"
        assert (tokenizer.eos, tokenizer.pad_id, tokenizer.stop_ids) == ((260,), 261, [260, IM_END])
    saved = json.loads((tmp_path / "saved/special_tokens_map.json").read_text())
    assert (saved["unk_token"], saved["additional_special_tokens"]) == ("<|pad|>", ["<|im_start|>", "<a>"])


@pytest.mark.parametrize(("reply", "warns"), [("x<a>y", False), ("x<end>y", True)])
def test_rows_may_hold_a_new_token_that_has_no_role(reply, warns, llama, tmp_path, caplog):
    prepare(load_settings(tiny.config(tmp_path, llama, [tiny.chat("Hi", reply)], model=NEW)))
    assert ("control tokens" in caplog.text) == warns


def test_new_rows_start_at_the_mean_and_lora_trains_them(llama, tmp_path):
    config = tiny.config(tmp_path, llama, model=NEW, trainer={"lora": {"rank": 2, "target_modules": ["q_proj"]}})
    model, before = load_trained_model(load_settings(config)), load_file(llama / "model.safetensors")
    assert trained_count(model, True) == 256 + 2 * 3 * 32 and model.config.vocab_size == 263
    base = lora.without_adapter(model)
    tables = {"model.embed_tokens": base.model.embed_tokens.merged(), "lm_head": base.lm_head.merged().T}
    for name, table in tables.items():
        old = before[f"{name}.weight"]
        np.testing.assert_allclose(table, [*old, *[old.mean(0)] * 3], atol=1e-8)


@pytest.mark.slow
def test_every_folder_of_a_run_with_new_tokens_scores_alike(llama, tmp_path):
    trainer = {"max_training_steps": 1, "lora": {"rank": 2, "use_rslora": True}}
    rows = [tiny.chat(str(n), "x<a>") for n in range(8)]
    run = train(tiny.config(tmp_path, llama, rows, model=NEW, trainer=trainer)).folder
    losses = [score(run / name, rows)["eval_loss"] for name in ("export", "adapter", "checkpoints/1")]
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-5)


def test_new_tokens_that_cannot_learn_are_named(llama, tmp_path, caplog):
    warn_once.cache_clear()
    declared(tmp_path, llama, model=NEW, trainer={"frozen_parameters": "embed"})
    assert "covers model.embed_tokens.weight, so the new tokens' rows" in caplog.text
    adapter = str(adapters.write_adapter(tmp_path / "adapter", {}))
    with pytest.raises(ValueError, match="special_tokens: The adapter was trained with 260 tokens"):
        declared(tmp_path, llama, model=NEW | {"adapter": adapter})


@pytest.mark.parametrize(
    ("config", "sections", "message"),
    [
        ({"model_type": "gemma4_text"}, {"model": NEW}, "has a second table of tokens"),
        ({"model_type": "t5"}, {"model": NEW, "trainer": {"lora": {"rank": 2}}}, "LoRA can't train new tokens"),
        ({"model_type": "t5"}, {"trainer": {"lora": {"modules_to_save": ["shared"]}}}, "are tied"),
        ({"model_type": "t5"}, {"trainer": {"neftune_noise_alpha": 5}}, "is for decoder-only models"),
    ],
)
def test_a_family_that_lacks_an_option_refuses_it(config, sections, message, tmp_path):
    (write_tokenizer(tmp_path / "base") / "config.json").write_text(json.dumps(config | {"vocab_size": VOCAB_SIZE}))
    with pytest.raises(ValueError, match=message):
        prepare(load_settings(tiny.config(tmp_path, tmp_path / "base", **sections)))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [None, {"rank": 2, "modules_to_save": ["embed_tokens"]}])
def test_a_reference_grows_with_the_model_and_a_loaded_one_stays(adapter, llama, tmp_path):
    loaded, rows = load_model(llama), [row | {"prompt": "<a>"} for row in pairs(6)]
    trainer = {"trainer_type": "dpo", "lora": adapter, "frozen_parameters": "layers.0"}
    result = train(tiny.config(tmp_path, llama, rows, model=NEW, trainer=trainer), model=loaded)
    losses = tiny.losses(result.folder)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-5) and abs(losses[-1] - np.log(2)) > 1e-3
    assert (loaded.config.vocab_size, trained_count(loaded, True)) == (VOCAB_SIZE, ALL)
    np.testing.assert_array_equal(adapters.logits(loaded), adapters.logits(load_model(llama)))
    again = load_model(export(result.folder, tmp_path / "again"))
    np.testing.assert_allclose(adapters.logits(again), adapters.logits(result.model), atol=1e-5)
