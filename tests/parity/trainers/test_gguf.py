"""GGUF exports, as llama.cpp runs them."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

from easydel.infra.base_module.text import Tokenizer
from easydel.modules import load_model
from easydel.trainers import train
from easydel.trainers.shipping.gguf.writing import GGUFFile
from tests.parity.trainers.llama_cpp import needs_llama_cpp, serving, write_tokenizer
from tests.trainers import tiny

pytestmark = needs_llama_cpp
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.2}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
ROPE = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]  # llama.cpp picks between two lists by its context's size, and we by a row's
LONG = {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS}
GEMMA = {"num_hidden_layers": 7, "head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 20}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
PHI = {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 64}
slow = pytest.mark.slow
CASES = [
    ("llama", "llama3", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    ("mistral", "mistral", {"head_dim": 32, "sliding_window": None}),
    ("qwen2", "qwen", {"rope_scaling": ROPE | {"rope_type": "yarn"}}),
    ("qwen3", "qwen", {"head_dim": 32}),
    ("gemma3_text", "gemma", GEMMA),
    ("phi3", "phi3", PHI),
    pytest.param("llama", "llama2", {"attention_bias": True, "mlp_bias": True}, marks=slow),
    pytest.param("llama", "gpt2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, marks=slow),
    pytest.param("mistral", "tekken", {}, marks=slow),
    pytest.param("phi3", "o200k", {}, marks=slow),
    pytest.param("phi3", "cl100k", {}, marks=slow),
    pytest.param("gemma3_text", "gemma", GEMMA | {"num_hidden_layers": 62, "initializer_range": 0.05}, marks=slow),
    pytest.param("gemma3", "gemma", GEMMA | {"final_logit_softcapping": None}, marks=slow),
]
TEXTS = [
    "The assignment statement is evaluated, and it's 1234567 CamelCase\n/ IT'S",
    "  two  spaces,\ta tab\n\n\nand lines .\r\n",
    "Grüße, 世界 🙂 <think> so <think>far",
]


def write_model(folder, family, vocabulary, **settings):
    folder.mkdir()
    settings = SIZES | settings | {"vocab_size": write_tokenizer(folder, vocabulary) + 5}
    kind = transformers.AutoModelForCausalLM
    if family == "gemma3":
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings = {"text_config": settings, "vision_config": tower | {"image_size": 28, "patch_size": 14}}
        settings |= {"mm_tokens_per_image": 4}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return load_model(folder), Tokenizer.from_pretrained(folder)


def continue_greedily(ask, prompt, count, banned=()):
    """The tokens, and the log-probabilities of the likeliest first ones."""
    greedy = {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[token, False] for token in banned]}
    reply = ask("/completion", prompt=prompt, n_predict=count, n_probs=5, return_tokens=True, **greedy)
    return reply["tokens"], {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}


def not_text(tokenizer):
    """A random model would draw these too, and the server fails on a reply that isn't UTF-8."""
    ids = range(tokenizer.backend.get_vocab_size() + 5)
    return [token for token in ids if not (text := tokenizer.decode([token])) or not text.isascii()]


@pytest.mark.parametrize(("family", "vocabulary", "settings"), CASES)
def test_llama_cpp_tokenizes_and_continues_as_we_do(family, vocabulary, settings, tmp_path):
    model, tokenizer = write_model(tmp_path / "model", family, vocabulary, **settings)
    GGUFFile(model, tokenizer, "fp32").write(tmp_path / "model.gguf", "A card")
    messages = [{"role": "user", "content": TEXTS[0]}]
    prompt = tokenizer.encode_prompt(messages)
    with serving(tmp_path / "model.gguf") as ask:
        rendered = ask("/apply-template", messages=messages)["prompt"]
        assert ask("/tokenize", content=rendered, add_special=True)["tokens"] == prompt  # as it does for a chat
        # This kind puts a space before a text but not after a special token, and the file follows its chats.
        for text in (f"<|im_end|>{text}" if vocabulary == "mistral" else text for text in TEXTS):
            # The template of this one writes no BOS.
            ids = tokenizer.encode(text)[vocabulary == "llama3" :]
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == ids
        assert "if x:\n    y" in ask("/detokenize", tokens=tokenizer.encode("if x:\n    y"))["content"]
        tokens, first = continue_greedily(ask, prompt, 12, not_text(tokenizer))
    logits = np.asarray(model(np.array([prompt + tokens])).logits)[0, len(prompt) - 1 : -1]
    allowed = ~np.isin(range(logits.shape[1]), not_text(tokenizer))
    assert len(tokens) == 12 and tokens == np.where(allowed, logits, -np.inf).argmax(-1).tolist()
    # llama.cpp reads GELU from a table in float16.
    tolerance = 1e-2 if family.startswith("gemma") else 1e-4
    assert first == pytest.approx({token: log_softmax(logits[0])[token] for token in first}, abs=tolerance)


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 127)])
def test_narrower_types(dtype, error, tmp_path):
    model, tokenizer = write_model(tmp_path / "model", "qwen3", "qwen", head_dim=32)
    for name in "fp32", dtype:
        GGUFFile(model, tokenizer, name).write(tmp_path / f"{name}.gguf", "A card")
    wide, narrow = (gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors for name in ("fp32", dtype))
    for exact, stored in zip(wide, narrow, strict=True):
        is_ragged = dtype == "q8_0" and "ffn_down" in exact.name  # Its rows have 80 values, and a block 32.
        kind = "F32" if exact.data.ndim == 1 else "F16" if is_ragged else dtype.upper().replace("FP", "F")
        assert stored.tensor_type.name == kind
        decoded = gguf.dequantize(stored.data, stored.tensor_type)
        np.testing.assert_allclose(decoded, exact.data, atol=error * np.abs(exact.data).max())
    with serving(tmp_path / f"{dtype}.gguf") as ask:
        _, likeliest = continue_greedily(ask, prompt := tokenizer.encode(TEXTS[0]), 1, not_text(tokenizer))
    assert np.asarray(model(np.array([prompt])).logits)[0, -1].argmax() in likeliest


@slow
def test_a_fine_tune_of_smollm2_chats_and_stops(tmp_path):
    trainer = {"max_training_steps": 2, "lora": {"rank": 4}, "export_format": "gguf"}
    result = train(tiny.config(tmp_path, SMOL, trainer=trainer))
    messages = [{"role": "user", "content": "What is the capital of France? It has 2,102,650 people."}]
    prompt = result.tokenizer.encode_prompt(messages)
    ours = result.model.generate(np.array([prompt]), max_new_tokens=80, do_sample=False)[0, len(prompt) :].tolist()
    with serving(result.folder / "export/model.gguf") as ask:
        assert continue_greedily(ask, prompt, 80)[0] == ours
        reply = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=80)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["choices"][0]["message"]["content"] == result.tokenizer.decode(ours)
    assert reply["choices"][0]["finish_reason"] == "stop"
