"""T5 and Whisper."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers.models.t5.modeling_t5 import T5Attention
from transformers.models.whisper.modeling_whisper import sinusoids
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from easydel.modules import load_model
from easydel.modules.families.t5 import distance_buckets
from easydel.modules.families.whisper_prompt import start_tokens
from tests.parity.models import suite
from tests.parity.models.tiny import WHISPER, Whisper, clips, noise

T5 = {
    "vocab_size": 67,
    "d_model": 32,
    "d_kv": 6,
    "d_ff": 48,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 7,
    "decoder_start_token_id": 0,
}
TARGETS = {"decoder_input_ids": np.random.default_rng(2).integers(3, 67, (2, 10))}
LANGUAGES = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 58, "<|fr|>": 59, "<|de|>": 60, "<|hi|>": 61},
    "task_to_id": {"translate": 64, "transcribe": 65},
    "no_timestamps_token_id": 66,
    "forced_decoder_ids": [[1, None], [2, 65]],
    "suppress_tokens": [1, 7, 58, 59, 60, 61],
    "_from_model_config": False,
}


class SeparateHead(suite.Case):
    """T5 v1.1 has a head of its own, which transformers 5 loads but can't make."""

    def save(self, folder):
        super().save(folder)
        tensors = load_file(folder / "model.safetensors") | {"lm_head.weight": noise(67, 32) / 4}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Multilingual(Whisper):
    def save(self, folder):
        super().save(folder)
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | LANGUAGES))


def t5(case=suite.Case, saved=None, **config):
    def inputs(config):
        return suite.padded_text(config) | TARGETS

    return case("t5", T5 | config, "AutoModelForSeq2SeqLM", inputs=inputs, prompts=suite.padded_text, saved=saved or {})


def whisper(case=Whisper, **config):
    auto = "AutoModelForSpeechSeq2Seq"
    return case("whisper", WHISPER | config, auto, inputs=lambda config: clips(config) | TARGETS, prompts=clips)


GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
VERSION_4 = dict.fromkeys(["scale_decoder_outputs", "dense_act_fn", "is_gated_act"]) | {"tie_word_embeddings": False}
FAMILIES = {"t5": t5(), "t5-v1.1": t5(SeparateHead, VERSION_4, **GATED), "whisper": whisper(Multilingual)}
VARIANTS = {
    "t5-v1.1-saved-by-version-5": t5(SeparateHead, **GATED),
    "t5-gated-and-tied": t5(**GATED | {"feed_forward_proj": "gated-silu"}),
    "whisper-english-untied": whisper(tie_word_embeddings=False),
}

family = suite.each(FAMILIES)
variant = suite.each(VARIANTS)
text = suite.each({"t5": FAMILIES["t5-v1.1"]})
speech = suite.each({"whisper": FAMILIES["whisper"]})
# The penalty keeps a random model from repeating one token.
GREEDY = {"max_new_tokens": 10, "repetition_penalty": 1.5}


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_greedy_tokens_in_a_batch_and_alone(family):
    suite.check_greedy_tokens(family, **GREEDY)
    case, _, reference, model = family
    prompts = case.prompts(reference.config)
    real = prompts.get("attention_mask", np.ones((2, 8)))[-1] != 0
    (alone,) = model.generate(next(iter(prompts.values()))[-1:, real], **GREEDY)
    np.testing.assert_array_equal(alone, model.generate(**prompts, **GREEDY)[-1, : len(alone)])


def test_variants(variant, tmp_path):
    suite.check_outputs(variant)
    suite.check_export(variant, tmp_path)


@pytest.mark.slow
def test_gradients_and_tokens_of_variants(variant, tmp_path):
    suite.check_outputs_and_gradients(variant, tmp_path)
    suite.check_greedy_tokens(variant, **GREEDY)


def test_labels_give_transformers_loss(family):
    case, _, reference, model = family
    source, labels = case.prompts(reference.config), TARGETS["decoder_input_ids"].copy()
    labels[1, 6:] = -100
    logits = torch.tensor(np.asarray(model(**source, decoder_input_ids=model.shift_right(labels)).logits))
    loss = torch.nn.functional.cross_entropy(logits.mT, torch.from_numpy(labels))
    assert loss.item() == pytest.approx(reference(**suite.tensors(source | {"labels": labels})).loss.item(), abs=1e-4)


def test_t5_continues_a_decoder_prompt(text):
    case, *rest = text
    begun = {"decoder_input_ids": TARGETS["decoder_input_ids"][:, :3]}
    suite.check_greedy_tokens((replace(case, prompts=lambda config: case.prompts(config) | begun), *rest), **GREEDY)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (32, 256), (64, 1024), (16, 100), (8, 54)])
def test_t5_buckets(count, reach, causal):
    expected = T5Attention._relative_position_bucket(torch.arange(-reach, reach + 1), not causal, count, reach)
    np.testing.assert_array_equal(distance_buckets(count, reach, causal), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "fr"},
        {"language": ["German", "<|hi|>"], "task": "translate"},
        {"task": "translate"},
        {"max_new_tokens": None, "max_length": 12},
    ],
    ids=str,
)
def test_whisper_prompts(speech, settings):
    suite.check_greedy_tokens(speech, **GREEDY | settings)


def test_whisper_leaves_out_the_end_token(speech):
    case, _, reference, model = speech
    stop = int(model.generate(**case.prompts(reference.config), **GREEDY)[0, 3])
    suite.check_greedy_tokens(speech, **GREEDY, eos_token_id=stop, pad_token_id=stop)


def test_whisper_knows_every_language_by_name():
    ids = {f"<|{code}|>": index for index, code in enumerate(sorted(set(TO_LANGUAGE_CODE.values())))}
    settings = {"decoder_start_token_id": 0, "lang_to_id": ids, "language": list(TO_LANGUAGE_CODE)}
    tokens, _ = start_tokens(settings, len(TO_LANGUAGE_CODE))
    assert tokens[:, 1].tolist() == [ids[f"<|{code}|>"] for code in TO_LANGUAGE_CODE.values()]


def test_whisper_from_scratch_has_sinusoids(speech):
    positions = load_model(speech[1], from_scratch=True).encoder.positions[...]
    np.testing.assert_allclose(positions, sinusoids(10, 32), atol=1e-5)
