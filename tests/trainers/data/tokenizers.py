"""A tiny byte-level tokenizer for tests: one token per UTF-8 byte, so expected ids can be worked out by hand."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<|pad|>", "<|bos|>", "<|im_start|>", "<|im_end|>"]
PAD, BOS, IM_START, IM_END = 256, 257, 258, 259
EOS = IM_END
VOCAB_SIZE = 260

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_tokenizer(folder, *, chat_template=CHATML, single=None, extra_tokens=(), **config):
    """Write tokenizer.json and tokenizer_config.json into `folder`, and return it as a Path.

    Ids 0 to 255 are bytes, then come SPECIAL_TOKENS and `extra_tokens`. `single` is what the tokenizer adds to
    a text, such as "<|bos|> $A". `config` overrides tokenizer_config.json, such as `pad_token="<|im_end|>"`.
    """
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *extra_tokens])
    if single:
        added = [(token, tokenizer.token_to_id(token)) for token in SPECIAL_TOKENS]
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=added)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<|pad|>",
        "bos_token": "<|bos|>",
        "eos_token": "<|im_end|>",
        "chat_template": chat_template,
    } | config
    settings = {key: value for key, value in settings.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
