"""GRPO, GSPO and RLOO against TRL: each loss on given log-probabilities, then whole runs on the same samples."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import jax
import numpy as np
import optax
import pytest
import torch
import transformers
import trl
from safetensors.numpy import load_file
from trl import rewards

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import load_settings
from easydel.infra.factory import TaskType
from easydel.trainers import train
from easydel.trainers.methods import find_method
from easydel.trainers.methods.rl.tools import Tools
from easydel.trainers.methods.writing import Writer
from easydel.trainers.step import assembly
from tests.trainers import rewarded, tiny
from tests.trainers.data.tokenizers import write_tokenizer
from tests.trainers.rewarded import ROWS
from tests.trainers.test_rl_tools import half


def uneven(completions, **_):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [None if n == 1 else -sum(map(str.isalpha, text)) / 20 for n, text in enumerate(texts)]


def length(completion_ids, **_):
    return [len(ids) % 3 for ids in completion_ids]


def theirs(folder, policy, method, options, functions=(uneven, length)):
    trainer, config = (trl.RLOOTrainer, trl.RLOOConfig) if method == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    if method == "gspo":
        options = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, **options}
        options.setdefault("epsilon_high", 4e-4)
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "num_generations": 4}
    plain |= {"lr_scheduler_type": "constant", "shuffle_dataset": False, "save_strategy": "no", "logging_steps": 1}
    return trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(policy),
        args=config(output_dir=str(folder / "trl"), **{"per_device_train_batch_size": 8, **plain, **options}),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(policy),
        reward_funcs=list(functions),
    )


def recorded(monkeypatch):
    """The samples of each of our generations."""

    def replies(*args, replies=Writer.replies, **more):
        found = replies(*args, **more)
        drawn.append([reply.token_ids for reply in found])
        return found

    drawn = []
    monkeypatch.setattr(Writer, "replies", replies)
    return drawn


def replayed(peer, drawn):
    is_rloo = isinstance(peer, trl.RLOOTrainer)
    peer._generate_single_turn = lambda *_, **__: drawn.pop(0) if is_rloo else (drawn.pop(0), None, None)
    peer.train()
    return peer.state.log_history


LOSSES = [
    (
        "grpo",
        {
            "loss_type": loss,
            "importance_sampling_level": level,
            "beta": beta,
            "epsilon_high": 1.2 if loss == "cispo" else 0.3,
        },
    )
    for loss in ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo")
    for level, beta in (("token", 0.3), ("sequence", 0.0))
] + [("grpo", {"delta": 1.4}), ("gspo", {"beta": 0.1}), ("rloo", {"beta": 0.0, "epsilon_high": 0.1})]


@pytest.mark.parametrize(
    ("method", "options"),
    LOSSES,
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_a_loss_and_its_gradient_away_from_the_sampling_weights(tmp_path, policy, method, options):
    options, draw = options | {"num_iterations": 2, "max_completion_length": 9}, np.random.default_rng(0)
    mask = np.arange(6) < np.array([6, 1, 3, 0, 5, 2, 6, 4])[:, None]
    mask[0, 2:4] = False  # a tool's result
    now, old, reference = (np.float32(mask * draw.normal(-2, 0.4, mask.shape)) for _ in range(3))
    gains = np.float32(draw.normal(size=8))

    trainer = {"trainer_type": method, "reward_funcs": ["exact_match"], **options}
    ours = find_method(load_settings({"model": {"name_or_path": "any"}, "trainer": trainer}), TaskType.CAUSAL_LM)
    counts = mask.sum(-1)
    batch = {"targets": np.where(mask, 0, -100), "advantages": gains, "old": old, "valid": np.ones(8)}
    batch |= {"target_counts": counts, "weights": ours.sample_weights(counts, counts), "fresh": np.zeros(8)}

    def means(logprobs):
        terms = ours.losses(logprobs * mask, batch, reference if ours.needs_guide else None)
        return (found := {name: total / count for name, (total, count) in terms.items()})["objective"], found

    gradient, found = jax.grad(means, has_aux=True)(now)

    peer, leaf = theirs(tmp_path, policy, method, options), torch.tensor(now, requires_grad=True)
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    peer._get_per_token_logps_and_entropies = lambda *_, **__: (leaf, torch.zeros(mask.shape), None)
    inputs = {name: np.ones((8, 6), int) for name in ("prompt_ids", "prompt_mask", "completion_ids")}
    inputs |= {"completion_mask": mask.astype(int), "advantages": gains, "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": old, "old_logps": old.sum(-1), "ref_per_token_logps": reference}
    loss = peer._compute_loss(peer.model, {name: torch.tensor(value) for name, value in inputs.items()})
    loss.backward()
    assert found["objective"] == pytest.approx(loss.item(), abs=1e-5) and np.abs(gradient).max() > 1e-3
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-6)
    logged = peer._metrics["train"]
    assert found["clip_ratio"] == pytest.approx(
        (logged["clip_ratio/region_mean"] or logged["cispo_clip_ratio"] or [0])[0]
    )
    assert found["clip_ratio"] > 0 or options.get("loss_type") == "sapo"
    assert found.get("kl", 0) == pytest.approx((logged["kl"] or [0])[0], abs=1e-5)


slow = pytest.mark.slow
RUNS = [
    ("grpo", {"beta": 0.2, "temperature": 0.8, "num_iterations": 2, "reward_weights": [0.5, 2], "epsilon": 0.02}),
    ("rloo", {"temperature": 0.8, "reward_clip_range": [-1, 1], "normalize_advantages": True}),
    pytest.param("grpo", {"mask_truncated_completions": True, "scale_rewards": "batch"}, marks=slow),
    pytest.param("grpo", {"loss_type": "dr_grpo", "scale_rewards": "none", "reward_weights": [3, 2]}, marks=slow),
    pytest.param("gspo", {"num_iterations": 2}, marks=slow),
    pytest.param("rloo", {"num_iterations": 2, "mask_truncated_completions": True}, marks=slow),
]


@pytest.mark.parametrize(("method", "options"), RUNS)
def test_a_run_on_the_same_samples(tmp_path, policy, made_by_transformers, monkeypatch, method, options):
    """TRL takes our samples in place of its own, and does its own scoring, advantages, losses and updates."""
    drawn = recorded(monkeypatch)
    steps, other = options.get("num_iterations", 1), made_by_transformers(seed=1)
    rate, options = 1.0 if steps == 1 else 0.05, options | {"max_completion_length": 128}
    monkeypatch.setattr(assembly, "build_optimizer", lambda *_: optax.sgd(rate))
    trainer = {"trainer_type": method, "reward_funcs": [uneven, length], "max_training_steps": steps, "clip_grad": 0}
    trainer |= options | {"shuffle_train_dataset": False, "max_length": 192}
    run = train(tiny.config(tmp_path, policy, ROWS, trainer=trainer, reference_model={"name_or_path": other})).folder
    (samples,) = drawn
    assert len(set(map(len, samples))) > 1 and max(map(len, samples)) == 128

    options |= {"max_steps": steps, "max_grad_norm": 0, "optim": "sgd", "learning_rate": rate}
    peer = theirs(tmp_path, policy, method, options)
    if peer.ref_model:
        peer.ref_model.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(other).state_dict())
    ours, logged = tiny.metrics(run), replayed(peer, drawn)
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in logged[:steps]], abs=1e-4)
    names = ["reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio"]
    names += [f"rewards/{name}/{figure}" for name in ("uneven", "length") for figure in ("mean", "std")]
    names += ["kl"] * ("kl" in logged[0]) + ["entropy"] * ("mask_truncated_completions" not in options)
    assert {name: ours[0][name] for name in names} == pytest.approx({name: logged[0][name] for name in names}, abs=1e-4)
    assert ours[-1]["clip_ratio"] == pytest.approx(logged[steps - 1]["clip_ratio/region_mean"], abs=1e-6)
    assert (ours[-1]["clip_ratio"] > 0) == (steps > 1)
    before, after = (load_file(Path(folder) / "model.safetensors") for folder in (policy, run / "export"))
    assert max(np.abs(before[name] - after[name]).max() for name in before) > 1e-2 * rate
    for name, parameter in peer.model.named_parameters():
        np.testing.assert_allclose(after[name], parameter.detach(), atol=1e-4 * rate, rtol=0, err_msg=name)


def test_trls_own_rewards_run_as_they_are(tmp_path, policy):
    functions = ["trl.rewards:think_format_reward", rewards.get_repetition_penalty_reward(1)]
    functions += [rewards.get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=8)]
    trainer = {"trainer_type": "grpo", "max_completion_length": 8, "max_training_steps": 1}
    (line,) = tiny.metrics(
        train(tiny.config(tmp_path, policy, [{"prompt": "a"}], trainer=trainer | {"reward_funcs": functions})).folder
    )
    form, repetition, overlong = (value for name, value in line.items() if name.endswith("/mean"))
    assert form == 0 and -1 <= repetition <= 0 and overlong == pytest.approx(-line["completion_length"] / 8)


@pytest.mark.slow
@pytest.mark.parametrize("method", rewarded.CURVES)
def test_the_stored_curves_are_trls(tmp_path, monkeypatch, method):
    drawn, config = recorded(monkeypatch), rewarded.config(tmp_path, method)
    train(config)
    options = rewarded.OPTIONS | {"max_steps": 4, "optim": "adamw_torch"}
    peer = theirs(tmp_path, config["model"]["name_or_path"], method, options, [rewarded.evenness])
    assert [line["loss"] for line in replayed(peer, drawn)[:4]] == pytest.approx(rewarded.CURVES[method], abs=1e-4)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss"])
def test_a_tools_result_follows_a_call_as_in_trl(tmp_path, name):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    end = {"llama3_1": "<|eot_id|>", "gptoss": "<|call|>"}.get(name, "<|im_end|>")
    folder = write_tokenizer(tmp_path, chat_template=template, extra_tokens=[end], eos_token=end)
    tools, tokenizer = (
        Tools([half], Tokenizer.from_pretrained(str(folder))),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    chat = ROWS[0]["prompt"]
    assert (
        tools.prompt({"prompt": chat})
        == tokenizer.apply_chat_template(chat, tools=[half], add_generation_prompt=True)["input_ids"]
    )
    (((result, _),),) = tools.run(
        [{"tool_calls": [{"id": "call00000", "function": {"name": "half", "arguments": {"x": 8}}}]}]
    )
    # TRL swaps in a template of its own where rendering more turns changes the earlier ones.
    steady = trl.chat_template_utils.get_training_chat_template(tokenizer) if name.startswith("qwen3") else None
    peer = SimpleNamespace(
        processing_class=tokenizer, _tokenizer=tokenizer, chat_template=steady, chat_template_kwargs={}
    )
    vars(peer).update(_is_vlm=False, eos_token_ids=[tokenizer.eos_token_id])
    assert tools.answer({"prompt": chat}, [result]) == trl.GRPOTrainer._get_tool_suffix_ids(peer, [result])
