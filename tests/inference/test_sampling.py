"""Drawing tokens, against probabilities worked in float64."""

import jax
import numpy as np
import pytest

from easydel.inference import SamplingParams, sampling

ROWS, VOCABULARY = 4000, 23
LOGITS = np.random.default_rng(0).normal(0, 2, VOCABULARY).astype(np.float32)


def draws(settings, rows=ROWS):
    counters = np.zeros((4, rows), np.uint32)
    counters[1] = np.arange(rows)
    return sampling.Draws(np.float32(settings)[:, None].repeat(rows, 1), counters)


def probabilities(temperature, top_k, top_p, min_p):
    p = np.exp(LOGITS.astype(float) / temperature)
    order = np.argsort(-p)
    p[order[top_k or VOCABULARY :]] = 0
    p /= p.sum()
    p[order[1:][np.cumsum(p[order])[:-1] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    "settings",
    [(1, 0, 1, 0), (3, 5, 1, 0), (2, 0, 0.7, 0), (2, 0, 1, 0.3), (4, 9, 0.8, 0.1), (1, 0, 0, 0), (3, 99, 1, 0)],
)
def test_tokens_follow_the_filtered_distribution(settings):
    tokens = sampling.draw(np.tile(LOGITS, (ROWS, 1)), draws(settings), ROWS)
    shares, expected = np.bincount(tokens, minlength=VOCABULARY) / ROWS, probabilities(*settings)
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / ROWS) + (expected > 0) / ROWS).all()
    assert shares[expected > 0.01].all()


def test_no_setting_sorts():
    text = sampling.draw.lower(np.tile(LOGITS, (2, 1)), draws((1, 5, 0.5, 0), 2), 2).as_text()
    assert "stablehlo.sort" not in text and "top_k" not in text


def test_a_row_without_finite_logits_is_marked_and_harms_no_other():
    logits = np.tile(LOGITS, (ROWS, 1))
    logits[0, 3], logits[1], logits[2, 0], logits[3, LOGITS.argmax()] = np.nan, -np.inf, np.inf, -np.inf
    tokens = sampling.draw(logits, draws((1e-30, 0, 1, 0)), ROWS)
    assert tokens[:5].tolist() == [sampling.NOT_FINITE] * 3 + np.argsort(LOGITS)[-2:].tolist()


def test_penalties_biases_and_masks():
    by = sampling.Adjustments(
        history=np.int32([[0, 1, 1, 2, 2, 5]]),
        prompt_lengths=np.int32([2]),
        penalties=np.float32([[2], [0.5], [0.25]]),
        biased=np.int32([[3, 5]]),
        biases=np.float32([[7, 9]]),
        allowed=np.uint32([[0b01111]]),
    )
    adjusted = jax.device_get(sampling.adjust(np.float32([[4, -1, 2, 1, 1]]), by))
    assert adjusted.tolist() == [[2, -2 - 0.5 - 0.25, 1 - 0.5 - 0.5, 8, -np.inf]]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"temperature": float("nan")}, "temperature must be a number from 0"),
        ({"max_tokens": 2.5}, "max_tokens must be an integer"),
        ({"n": 129}, "n must be an integer from 1 to 128"),
        ({"top_p": None}, "top_p must be"),
        ({"stop": [""]}, "1 to 1000 characters"),
        ({"logit_bias": {3: 101}}, "from -100 to 100"),
        ({"logit_bias": None}, "logit_bias must be a mapping, not None"),
        ({"stop_token_ids": 2}, "stop_token_ids must be a list, not 2"),
        ({"stop": 2}, "stop must be a text or a list"),
        ({"json_schema": "{}"}, "must be a mapping"),
    ],
)
def test_a_wrong_setting_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**setting)
