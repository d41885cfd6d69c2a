"""Every generating family through the engine: transformers' greedy tokens, and its log-probabilities."""

import inspect

import jax
import numpy as np
import pytest
import torch

from easydel.inference import Prompt, SamplingParams, eSurge
from easydel.infra.factory import registry
from easydel.modules import load_model
from easydel.modules.layers import FixedState
from tests.parity.models import suite, test_decoders, test_encoder_decoders, test_rotary
from tests.parity.models.tiny import noise

NEW = 14
# The penalty keeps a random model from repeating one token.
GREEDY = SamplingParams(max_tokens=NEW, temperature=0, repetition_penalty=1.5, logprobs=0)
# Four such sequences need more than twice these pages, and a prompt takes several steps.
SMALL = {"max_model_len": 40, "max_num_seqs": 4, "page_size": 4, "num_pages": 14, "max_num_batched_tokens": 8}
decoder = suite.each(
    test_decoders.FAMILIES | test_rotary.BY_LENGTH,
    slow=(*test_decoders.RECOMBINED, "gemma4_text", "gemma4_text-experts", "ministral3"),
)
two_sided = suite.each(test_encoder_decoders.FAMILIES)
QUICK_WITH_IMAGES = ("llava", "idefics3", "qwen2_vl", "gemma4", "qwen3_vl")


def pytest_generate_tests(metafunc):
    if "seeing" in metafunc.fixturenames:
        cases = {name: case for name, case in suite.families().items() if case.picture}
        metafunc.parametrize("seeing", suite.sampled(cases, QUICK_WITH_IMAGES))


def ids(seed, length):
    return np.random.default_rng(seed).integers(3, 57, length).tolist()


def greedy(reference, **inputs):
    """transformers' new tokens for one row, and their log-probabilities."""
    settings = {"max_new_tokens": NEW, "repetition_penalty": 1.5, "do_sample": False}
    tensors = {name: torch.tensor(np.asarray(value)) for name, value in inputs.items()}
    made = reference.generate(**tensors, **settings, output_logits=True, return_dict_in_generate=True)
    tokens = made.sequences[0, -len(made.logits) :].tolist()
    return tokens, [step[0].log_softmax(-1)[token].item() for step, token in zip(made.logits, tokens, strict=True)]


def check(engine, prompts, expected):
    results = engine.generate(prompts, GREEDY)
    for result, (tokens, logprobs) in zip(results, expected, strict=True):
        assert result.outputs[0].token_ids == tokens
        np.testing.assert_allclose([one.logprob for one in result.outputs[0].logprobs], logprobs, **suite.TOLERANCE)
    return results


def states(model):
    return [mixer and mixer.paged_state for mixer in model.model.mixers]


def check_every_way(engine, prompts, expected):
    check(engine, prompts[:1], expected[:1])
    recurrent = any(isinstance(part, FixedState) for part in jax.tree.leaves(states(engine.model)))
    assert bool(check(engine, prompts[:1], expected[:1])[0].cached_tokens) != recurrent
    assert not engine.stats().preemptions
    check(engine, prompts, expected)
    assert engine.stats().preemptions
    assert not engine.stats().used_pages


def test_text(decoder):
    case, folder, _, model = decoder
    prompts = [ids(seed, length) for seed, length in enumerate((13, 22, 9, 1, 3, 2, 7))]
    prompts[-1] = prompts[0][:7]  # Where rotary positions depend on the length, these two can't share pages.
    # A dynamic scaling in transformers remembers the longest row that it has seen.
    expected = [greedy(case.load_reference(folder), input_ids=[prompt]) for prompt in prompts]
    # A window's pool needs few pages for each sequence.
    pages = 14 if None in model.model.spec.windows else 5
    check_every_way(eSurge(model, **SMALL | {"num_pages": pages}), prompts, expected)


def test_with_images(seeing, tmp_path):
    case, _, reference, model = suite.made(seeing, tmp_path)
    marks = inspect.signature(reference.forward).parameters.keys() & {"mm_token_type_ids", "token_type_ids"}
    prompts, expected = [], []
    # The first two differ only in their images. Qwen's images are always closed by a token of text.
    for seed, after in enumerate((3, 3, int(case.model_type.startswith("qwen")), 9)):
        tokens, images = case.picture(seed)
        prompts.append(Prompt([5, 9, 8, *tokens, *ids(0, after)], images))
        row = np.array([prompts[-1].ids])
        kinds = dict.fromkeys(marks, (row == model.config.image_token_id).astype(int))
        expected.append(greedy(reference, input_ids=row, **images, **kinds))
    check_every_way(
        eSurge(model, **SMALL), [*prompts, ids(1, 6)], [*expected, greedy(reference, input_ids=[ids(1, 6)])]
    )


def test_with_an_encoder(two_sided):
    case, _, reference, model = two_sided
    if case.model_type == "t5":
        prompts = [ids(seed, length) for seed, length in enumerate((9, 5, 1, 7, 10, 3))]
        expected = [greedy(reference, input_ids=[prompt]) for prompt in prompts]
    else:
        clips = 3 * noise(6, 1, reference.config.num_mel_bins, 2 * reference.config.max_source_positions)
        prompts = [Prompt([1, 59, 65, 66], {"input_features": clip}) for clip in clips]
        expected = [greedy(reference, input_features=clip, decoder_input_ids=[[1, 59, 65, 66]]) for clip in clips]
    engine = eSurge(model, max_model_len=24, max_num_seqs=4)
    check(engine, prompts[:1], expected[:1])
    check(engine, prompts, expected)


def test_no_generating_family_is_left_out():
    ours = {name: registry.classes(name).values() for name in registry.model_types()}
    generating = {
        name
        for name, classes in ours.items()
        if any(hasattr(cls, "generate") and cls.__module__.startswith("easydel.") for cls in classes)
    }
    assert generating == {case.model_type for case in suite.families().values() if case.prompts}


@pytest.mark.slow
def test_a_real_chat_model():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    chats = [[{"role": "user", "content": text}] for text in ("Name three fruits.", "Write 你好 and an emoji.")]
    engine = eSurge(load_model(name), max_model_len=256, max_num_seqs=2, max_num_batched_tokens=32)
    for chat, result in zip(chats, engine.chat(chats, SamplingParams(max_tokens=24, temperature=0)), strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = reference.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert result.outputs[0].token_ids == new.tolist()
        assert result.outputs[0].text == tokenizer.decode(new, skip_special_tokens=True)
