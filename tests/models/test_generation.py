import re

import jax
import numpy as np
import pytest

from easydel.infra.base_module.generation import loop as generation
from easydel.infra.base_module.generation import sampling
from easydel.infra.base_module.generation_settings import DEFAULTS
from easydel.modules import load_model, lora
from tests.models import tiny

A, B = [3, 9, 27, 7, 21], [26, 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


def test_greedy_tokens_alone_and_padded_on_either_side(model):
    assert model.generate([A], max_new_tokens=12).tolist() == [A + tiny.greedy(A, 12)]
    ids, mask = [A, [0, 0, 0, *B], [*B, 0, 0, 0]], [[1] * 5, [0, 0, 0, 1, 1], [1, 1, 0, 0, 0]]
    expected = [row + tiny.greedy(prompt, 12) for row, prompt in zip(ids, (A, B, B), strict=True)]
    assert model.generate(ids, mask, max_new_tokens=12).tolist() == expected


def test_rows_stop_at_any_stop_id_and_tokens_are_streamed(model):
    a, b = tiny.greedy(A, 3), tiny.greedy(A[::-1], 4)
    assert not {a[-1], b[-1]} & {*a[:-1], *b[:-1]}
    streamed = []
    settings = {"eos_token_id": [a[-1], b[-1]], "pad_token_id": 1}
    result = model.generate([A, A[::-1]], max_new_tokens=12, on_token=streamed.append, **settings)
    assert result[:, 5:].tolist() == np.transpose(streamed).tolist() == [[*a, 1], b]


def test_the_generation_config_is_the_default(tmp_path):
    saved = {"repetition_penalty": 3.0, "max_new_tokens": 14, "num_beams": 4}
    model = load_model(tiny.save(tmp_path, generation=saved))
    with pytest.raises(ValueError, match="pass num_beams=1"):
        model.generate([A])
    assert model.generate([A], num_beams=1)[0, 5:].tolist() == tiny.greedy(A, 14, 3.0) != tiny.greedy(A, 14)
    assert model.generate([A], num_beams=1, max_length=8, repetition_penalty=1)[0, 5:].tolist() == tiny.greedy(A, 3)


def test_new_prompts_weights_seeds_and_temperatures_compile_nothing(folder, model):
    def programs():
        return generation._start._cache_size(), generation._advance._cache_size()

    first = model.generate([A], do_sample=True, max_new_tokens=16, seed=1)
    before = programs()
    assert (model.generate([A], do_sample=True, max_new_tokens=16, seed=1) == first).all()
    assert (model.generate([A], do_sample=True, max_new_tokens=16, seed=2) != first).any()
    other = load_model(folder, from_scratch=True)
    for length in range(1, 17):
        other.generate([[5] * length], do_sample=True, max_new_tokens=length, temperature=length / 10, seed=length)
    assert programs() == before


def test_weights_can_be_donated_after_generating(folder):
    donate = jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(10):  # Whether NumPy's memory is aligned, and so borrowed, is chance.
        model = load_model(folder)
        lora.add_lora(model)
        model.generate([A], max_new_tokens=12)
        for weight in jax.tree.leaves(model.model):
            address = weight.unsafe_buffer_pointer()
            assert donate(weight).unsafe_buffer_pointer() == address


@pytest.mark.parametrize("rows", [1, 2])
def test_a_step_copies_no_weight_and_no_cache_and_is_float32(folder, monkeypatch, rows):
    programs, advance = [], generation._advance

    def recorded(*arguments):
        programs.append(advance.lower(*arguments).compile())
        return programs[-1](*arguments)

    monkeypatch.setattr(generation, "_advance", recorded)
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    model = load_model(folder, from_scratch=True, dtype="bfloat16", param_dtype="bfloat16", **sizes)
    model.generate([A] * rows, max_new_tokens=257)
    one_cache, one_weight = rows * 2 * 528 * 32 * 4, 128 * 256 * 4
    assert programs[0].memory_analysis().temp_size_in_bytes < min(one_cache, one_weight)
    assert not re.search(r"bf16\[", programs[0].as_text())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"top_h": 0.6}, [0, 4, 0, 3]),  # The entropy is 1.28, of which the likeliest give 0.37, 0.36 and 0.32.
        ({"top_h": 0.9, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"suppress_tokens": [1], "eos_token_id": 2, "min_new_tokens": 1}, [1, 0, 0, 3]),
    ],
)
def test_sampling_frequencies(settings, expected):
    sampler = sampling.Sampler.from_settings(DEFAULTS | {"do_sample": True} | settings, seed=0)
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32), (8000, 1))
    counts = np.bincount(jax.jit(lambda logits: sampler(logits, None, 0))(logits), minlength=4)
    assert ((counts > 0) == np.greater(expected, 0)).all()
    np.testing.assert_allclose(counts / 8000, np.divide(expected, sum(expected)), atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": A}, r"shape \[batch, length\]"),
        ({"input_ids": [[]]}, r"shape \[batch, length\]"),
        ({"input_ids": [[37]]}, "Token 37 is outside the vocabulary"),
        ({"attention_mask": [B]}, "attention_mask has shape"),
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer of at least 1"),
        ({"max_length": 5}, "already fills max_length"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"temprature": 0.5}, "no option temprature"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**{"input_ids": [A]} | arguments)
