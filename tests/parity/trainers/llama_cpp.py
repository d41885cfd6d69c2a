"""llama.cpp's server on loopback, and tokenizers of the kinds that published models have."""

import contextlib
import shutil
import socket
import subprocess
import time
from pydoc_data.topics import topics

import httpx
import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.trainers.data.tokenizers import CHATML

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")
CORPUS = [line for name in sorted(topics)[:30] for line in topics[name].splitlines()] + ["it's 12345 CamelCase\n/"] * 99
MARKERS = ["<|im_start|>", "<|im_end|>"]
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@contextlib.contextmanager
def serving(path):
    """Gives `ask(route, **body)`. The cache is float32, like ours."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -np 1 -c 256 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup --jinja"
    log = path.with_suffix(".log")
    with (
        log.open("w") as errors,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        server = subprocess.Popen(["llama-server", "-m", path, *options.split()], stdout=errors, stderr=errors)
        try:
            while not _is_ready(client):
                assert server.poll() is None, log.read_text(errors="replace")[-3000:]
                time.sleep(0.1)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()
            server.wait()


def _is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success


def _byte_level(*splits, ignore_merges=False):
    # Merges that cross words and numbers, so that another splitting rule gives other ids.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(list(splits)), tokenizers.decoders.ByteLevel()
    return backend


def _by_pattern(pattern, **options):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return _byte_level(split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), **options)


def _pieces(folder, kind, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return kind.from_pretrained(folder, bos_token="<s>", eos_token="</s>", add_bos_token=True, **options)


def write_tokenizer(folder, kind):
    """Trains one, and gives its size."""
    generic, strips = transformers.PreTrainedTokenizerFast, kind == "phi3"
    if kind in ("llama2", "mistral", "phi3", "gemma"):
        made = _pieces(folder, transformers.GemmaTokenizer if kind == "gemma" else transformers.LlamaTokenizer)
        if kind in ("llama2", "phi3"):  # as the older files have it
            made.backend_tokenizer.pre_tokenizer = None
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            made.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    elif kind == "qwen":
        backend = _by_pattern(transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX)
        backend.normalizer = normalizers.NFC()
        made = generic(tokenizer_object=backend)
    elif kind == "gpt2":
        made = generic(tokenizer_object=_byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False)))
    else:
        pattern = {"tekken": TEKKEN, "o200k": O200K}.get(kind) or TikTokenConverter().pattern
        backend = _by_pattern(pattern, ignore_merges=kind in ("llama3", "tekken"))
        made = generic(tokenizer_object=backend, bos_token="<|begin|>", add_bos_token=True)
    made.add_tokens([tokenizers.AddedToken(text, special=True, normalized=False, rstrip=strips) for text in MARKERS])
    made.add_tokens([tokenizers.AddedToken("<think>", normalized=False, rstrip=strips)])
    if kind == "gemma":  # The published file lists its runs of spaces and of line breaks so.
        runs = sorted(token for token in made.get_vocab() if len(token) > 1 and not token.strip("▁"))
        made.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in (*runs, "\n", "\n\n")])
    made.add_special_tokens({"eos_token": "<|endoftext|>"})
    made.chat_template = CHATML if kind == "llama3" or not made.bos_token else "{{ bos_token }}" + CHATML
    made.save_pretrained(folder)
    return len(made)
