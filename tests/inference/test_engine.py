"""The engine on a tiny Llama, against its forward pass in float64."""

import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jax
import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax

from easydel.inference import Prompt, SamplingParams, eSurge
from easydel.inference.pages import PagePool
from easydel.infra.base_module.text import Tokenizer
from easydel.modules import load_model
from tests.inference.llama import PROMPTS, SMALL, logits_of, write_llama
from tests.trainers.data.tokenizers import EOS

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(folder):
    return eSurge(load_model(folder), **SMALL)


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def check_greedy(logits, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply and logits(prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply


def test_requests_that_outgrow_the_pages_are_all_answered_and_nothing_compiles(engine, logits):
    before = engine.stats().preemptions
    with mock.patch("jax._src.compiler.compile_or_get_cached", side_effect=AssertionError("It compiles")):
        check_greedy(logits, PROMPTS, tokens(engine.generate(PROMPTS, replace(GREEDY, max_tokens=40))))
    assert engine.stats().preemptions > before
    assert engine.stats()[:4] == (0, 0, 30, 0)


def test_a_chat_goes_on_from_its_cache(engine, logits):
    (first,) = tokens(engine.generate([PROMPTS[2]], GREEDY))
    (second,) = engine.generate(longer := [*PROMPTS[2], *first, 7, 8], GREEDY)
    assert second.cached_tokens == 40
    check_greedy(logits, [longer], tokens([second]))


def test_a_seeded_sample_does_not_depend_on_its_neighbours(engine):
    seeded = SamplingParams(max_tokens=40, seed=5, top_p=0.9, top_k=50, ignore_eos=True)
    (alone,) = tokens(engine.generate([PROMPTS[1]], seeded))
    others = [SamplingParams(max_tokens=40, min_p=0.1), GREEDY, replace(seeded, presence_penalty=1), seeded]
    assert tokens(engine.generate([PROMPTS[3], PROMPTS[4], PROMPTS[2], PROMPTS[1]], others))[-1] == alone
    (three,) = engine.generate([PROMPTS[1]], replace(seeded, n=3))
    assert three.outputs[0].token_ids == alone
    (other,) = tokens(engine.generate([PROMPTS[1]], replace(seeded, seed=5 + 2**32)))
    assert len({tuple(ids) for ids in (other, *(output.token_ids for output in three.outputs))}) == 4


@pytest.mark.parametrize("count", [0, 5])
def test_log_probabilities_of_prompt_and_reply(engine, logits, count):
    params = SamplingParams(max_tokens=count, temperature=2, logprobs=3, prompt_logprobs=3, n=2, ignore_eos=True)
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, params), strict=True):
        ids, reported = prompt + result.outputs[1].token_ids, result.prompt_logprobs + result.outputs[1].logprobs
        assert [one.token_id for one in reported] == ids[1:] and len(ids) == len(prompt) + count
        for one, expected in zip(reported, log_softmax(logits(ids), -1), strict=False):
            assert list(one.top) == np.argsort(-expected)[:3].tolist()
            np.testing.assert_allclose([one.logprob, *one.top.values()], expected[[one.token_id, *one.top]], atol=1e-4)


def test_a_prompt_is_scored_from_an_offset_on_its_cached_start(engine, logits):
    context, asked = PROMPTS[3][::-1], {"max_tokens": 0, "prompt_logprobs": 0, "last_token_alternatives": [9, 3]}
    prompts = [
        [*context, 5],
        [*context, *PROMPTS[1]],
        [*context, *PROMPTS[3][:47]],
    ]  # The last is one too long to read.
    results = engine.generate(prompts, SamplingParams(prompt_logprobs_from=50, n=2, **asked))
    assert [result.cached_tokens for result in results] == [0, 48, 48]
    for prompt, result in zip(prompts, results, strict=True):
        places, wanted = [*range(49, len(prompt) - 1), -1, -1], [*prompt[50:], 9, 3]
        assert [one.token_id for one in result.prompt_logprobs] == wanted
        expected = log_softmax(logits(prompt[:-1]), -1)[places, wanted]
        np.testing.assert_allclose([one.logprob for one in result.prompt_logprobs], expected, atol=1e-4)


def test_penalties_see_every_token_so_far(engine, logits):
    params = replace(GREEDY, repetition_penalty=1.3, presence_penalty=-1.0, frequency_penalty=0.4, logit_bias={7: 2})
    prompt, reply = PROMPTS[2], []
    for _ in range(params.max_tokens):
        scores, seen = logits(prompt + reply)[-1], list(set(prompt + reply))
        scores[7] += 2
        scores[seen] *= np.where(scores[seen] < 0, 1.3, 1 / 1.3)
        counts = np.bincount(np.array(reply, int), minlength=len(scores))
        reply.append(int((scores + (counts > 0) - 0.4 * counts).argmax()))
    assert tokens(engine.generate([prompt, PROMPTS[0]], [params, GREEDY]))[0] == reply


def test_what_ends_a_reply(engine):
    def reply(**settings):
        output = engine.generate("Hi", SamplingParams(temperature=0, **settings))[0].outputs[0]
        return output.text, output.token_ids, output.finish_reason

    assert reply(logit_bias={EOS: 100}) == ("", [EOS], "stop")
    assert reply(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=2) == ("", [EOS] * 2, "length")
    assert reply(logit_bias={97: 100}, stop="aaa") == ("", [97] * 3, "stop")
    assert reply(logit_bias={97: 100}, stop="aaa", max_tokens=2) == ("aa", [97] * 2, "length")
    assert reply(logit_bias={97: 100}, stop_token_ids=[97]) == ("", [97], "stop")
    assert reply(logit_bias={97: 100}, max_tokens=None)[0] == "a" * 94


def test_replies_follow_a_json_schema(engine):
    fields = {"name": {"type": "string", "maxLength": 3}, "age": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    (result,) = engine.generate("Hi", SamplingParams(max_tokens=None, json_schema=schema, n=6, seed=0))
    for output in result.outputs:
        jsonschema.validate(json.loads(output.text), schema)
        assert output.finish_reason == "stop"


def test_a_stream_is_the_reply_in_pieces_and_closing_it_frees_its_pages(engine):
    (whole,) = engine.chat([{"role": "user", "content": "Hi"}], GREEDY)
    assert engine.tokenizer.decode(whole.prompt_token_ids) == "user\nHi\nassistant\n"
    deltas = list(engine.stream(whole.prompt_token_ids, GREEDY))
    assert [delta.finish_reason for delta in deltas] == [None] * 23 + ["length"]
    assert "".join(delta.text for delta in deltas) == engine.tokenizer.decode(whole.outputs[0].token_ids)
    with engine.running():
        next(stream := engine.stream("Hi", replace(GREEDY, max_tokens=None, n=8)))
        stream.close()
    assert engine.stats()[:4] == (0, 0, 30, 0)


def test_a_cancelled_request_ends_at_once_whether_it_runs_or_waits(engine):
    known = threading.Event()
    request = engine.submit("Hi", replace(GREEDY, n=6), lambda delta: known.wait() and request.cancel())
    known.set()
    outputs = request.result().outputs
    assert {(len(one.token_ids), one.finish_reason) for one in outputs} == {(1, "abort"), (0, "abort")}


@pytest.mark.parametrize("listener", [lambda delta: 1 / 0, sys.exit], ids=["an error", "an exit"])
def test_a_listener_that_fails_harms_no_other_request(engine, logits, listener):
    request = engine.submit("Hi", GREEDY, listener)
    with ThreadPoolExecutor(6) as threads:
        replies = threads.map(lambda prompt: tokens(engine.generate([prompt], GREEDY))[0], PROMPTS)
    check_greedy(logits, PROMPTS, replies)
    assert request.result().outputs[0].finish_reason == "abort"


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ("\ud800", {}, "surrogates"),
        ([1, 260], {}, "token 260, outside the vocabulary of 260"),
        ([-1], {}, "token -1"),
        ([1.5], {}, "list of token ids"),
        ([1] * 90, {"max_tokens": 7}, "90 tokens and 7 new ones don't fit the context of 96"),
        ([1] * 96, {"max_tokens": None}, "96 tokens and 1 new"),
        ("Hi", {"logit_bias": {300: 1}}, "logit_bias has the token 300"),
        ("Hi", {"json_schema": {"type": "sentence"}}, "JSON Schema can't be used: .*sentence"),
        ("Hi", {"json_schema": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}}, "can't be used: parser"),
        ("Hi", {"json_schema": {"type": "string", "pattern": "(a"}}, "unclosed group"),
        ("Hi", {"json_schema": {"title": "x" * 100_000}}, "limit is 100,000"),
        ([1] * 98, {"max_tokens": 0, "prompt_logprobs": 0}, "98 tokens and 0 new"),
        ("Hi", {"prompt_logprobs": 0, "last_token_alternatives": [260]}, "alternatives has the token 260"),
        ("H", {"prompt_logprobs": 0, "last_token_alternatives": [3]}, "needs the prompt's last token to be scored"),
        ("Hi", {"prompt_logprobs_from": 2}, "need prompt_logprobs"),
        (Prompt([1], {"pixel_values": np.zeros(3)}), {}, "pixel_values"),
    ],
    ids=range(17),
)
def test_a_bad_request_is_refused_and_starts_no_other(engine, prompt, settings, message):
    before = engine.stats()
    with pytest.raises(ValueError, match=message):
        engine.generate(["fine", prompt], [GREEDY, SamplingParams(**settings)])
    assert engine.stats() == before


@pytest.mark.parametrize("setting", [{"page_size": 48}, {"max_num_seqs": 0}, {"hbm_utilization": 2}])
def test_a_bad_setting_is_refused_before_anything_loads(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        eSurge("no/such-model", **setting)


def test_new_weights_are_read_in_place_and_old_pages_forgotten(folder, tmp_path):
    engine, trained = eSurge(load_model(folder), **SMALL), load_model(write_llama(tmp_path, seed=1))
    engine.generate(PROMPTS[3], GREEDY)
    engine.update_weights(trained)
    logits = logits_of(tmp_path)
    check_greedy(logits, [PROMPTS[3]], tokens(engine.generate(PROMPTS[3], GREEDY)))
    ours, theirs = (next(iter(one.model.layers.runs)).mlp.up_proj.kernel.get_value() for one in (engine.model, trained))
    assert np.shares_memory(np.asarray(ours), np.asarray(theirs))

    engine.update_weights(jax.tree.map(lambda x: x * np.nan if x.dtype == "float32" else x, trained))
    (result,) = engine.generate("Hi", GREEDY)
    assert result.outputs[0].finish_reason == "error" and "not finite" in result.error
    engine.update_weights(trained)  # Its pages still hold NaN.
    check_greedy(logits, PROMPTS, tokens(engine.generate(PROMPTS, GREEDY)))


def test_no_request_starts_while_the_weights_change(engine):
    started, forget = [], PagePool.forget_all
    other = threading.Thread(target=lambda: started.append(engine.submit("Hi", GREEDY)))

    def slowly(pool):
        other.start()
        other.join(0.2)
        assert not started
        forget(pool)

    with mock.patch.object(PagePool, "forget_all", slowly):
        engine.update_weights(engine.model)
    other.join()
    assert started[0].result().outputs[0].finish_reason == "length"


@pytest.mark.heavy
def test_a_folder_without_a_tokenizer_gives_ids_alone(folder, logits, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    engine = eSurge(load_model(tmp_path), tokenizer=Tokenizer.from_pretrained(tmp_path), **SMALL)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        engine.generate("Hi")
    check_greedy(logits, PROMPTS[:2], tokens(engine.generate(PROMPTS[:2], GREEDY)))


def test_a_failed_step_ends_every_request_with_its_cause(folder):
    engine = eSurge(load_model(folder), **SMALL)
    broken = mock.patch("easydel.inference.paged_runner.PagedRunner.decode", side_effect=MemoryError("no room"))
    with broken, pytest.raises(RuntimeError, match="no room"):
        engine.generate(PROMPTS, GREEDY)
    with pytest.raises(RuntimeError, match="takes no more requests"):
        engine.submit("Hi")
