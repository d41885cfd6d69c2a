"""Makes an exported tokenizer give, in transformers, the ids that it gave here.

Most of transformers' classes keep only the vocabulary of tokenizer.json, and build the rest in their own way. The
generic class reads all of it, so an export names that one, and spells out what the other would have assumed.
"""

import json
from collections.abc import Mapping

import tokenizers

from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json

from . import token_lists
from .token_lists import TokenLists, added_tokens_decoder, content_of

_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_NEEDED = ("whisper", "clip")  # Their processors or their decoding call methods that the generic class lacks.
_END = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA = _PIECES | {"sep_token": "</s>", "cls_token": "<s>", "pad_token": "<pad>", "mask_token": "<mask>"}
# What a class assumes, by the start of its name, or of the model_type where the files name no class.
_ASSUMED: dict[str, Json] = {
    "bert": _BERT | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    "codellama": _PIECES | {"padding_side": "left"},
    "cohere": {"padding_side": "left"},
    "distilbert": _BERT,
    "gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")} | {"padding_side": "left"},
    "gpt2": _END,
    "gptneox": _END | {"pad_token": "<|padding|>"},
    "llama": _PIECES | {"padding_side": "left"},
    "qwen": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "roberta": _ROBERTA,
    "siglip": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "</s>", "model_max_length": 64},
    "t5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "xlmroberta": _ROBERTA,
}


def with_same_ids(files: Mapping[str, bytes], model_config: Json, rules: int) -> dict[str, bytes]:
    """A tokenizer's files, with another tokenizer_config.json if transformers would read them otherwise than we do."""
    if "tokenizer.json" not in files:
        return dict(files)
    config, special_map, added = (json.loads(files.get(name, b"{}")) for name in token_lists.FILES)
    lists, model_type = TokenLists(config, special_map, added, rules), model_config.get("model_type")
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    kind = str(declared or model_type).replace("_", "").lower()
    backend = lists.load(files["tokenizer.json"], "tokenizer.json")
    if model_type == "qwen2" and "Split(" not in str(backend.pre_tokenizer):
        warn_once(
            "AutoTokenizer splits text in Qwen's way for every qwen2 model, and this tokenizer doesn't. "
            "To get the same ids from the saved folder, load it with PreTrainedTokenizerFast."
        )
    if kind.startswith(_NEEDED) or (declared in _GENERIC and "auto_map" not in config and rules > 1):
        return dict(files)
    assumed = next((values for start, values in _ASSUMED.items() if kind.startswith(start)), {})
    if model_type == "bert":  # It reads token types, whichever class gave them.
        assumed = assumed | {"model_input_names": _ASSUMED["bert"]["model_input_names"]}
    text = json.dumps(_spelt_out(lists, backend, assumed), indent=2)
    return {**files, "tokenizer_config.json": text.encode()}


def _spelt_out(lists: TokenLists, backend: tokenizers.Tokenizer, assumed: Json) -> Json:
    listed = added_tokens_decoder(backend)
    whole = {token["content"] for token in listed.values()}  # To name any other token would add it.
    config = {key: value for key, value in assumed.items() if not key.endswith("_token") or value in whole}
    config = {"model_input_names": ["input_ids", "attention_mask"]} | config | lists.config | lists.named
    config |= {name: None for name, text in lists.named.items() if backend.token_to_id(text) is None}
    for key in ("auto_map", "split_special_tokens", "additional_special_tokens"):
        config.pop(key, None)
    if not config.get("extra_special_tokens") or isinstance(config["extra_special_tokens"], list):
        config.pop("extra_special_tokens", None)  # transformers 4 takes no list here
    if unnamed := [text for text in map(content_of, lists.unnamed) if text in whole]:
        config["additional_special_tokens"] = unnamed
    return config | {"tokenizer_class": _GENERIC[0], "added_tokens_decoder": listed}
