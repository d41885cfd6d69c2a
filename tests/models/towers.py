"""The config.json of a tiny model of each family that has an encoder. Token ids suit the byte-level tokenizer."""

import json

from tests.trainers.data.tokenizers import BOS, EOS, PAD, VOCAB_SIZE

IMAGE_ID = VOCAB_SIZE
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": VOCAB_SIZE + 4, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
TEXT = TOWER | TOKENS
VISION = TOWER | {"image_size": 8, "patch_size": 4}
CAPTIONS = {"text_config": TEXT | {"max_position_embeddings": 16}, "vision_config": VISION}
CHATS = {"text_config": TEXT | {"num_key_value_heads": 1}, "vision_config": VISION, "image_token_id": IMAGE_ID}
SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}

ARCHITECTURES = {
    "bert": ("BertForSequenceClassification", TEXT),
    "roberta": ("RobertaForSequenceClassification", TEXT),
    "distilbert": ("DistilBertForSequenceClassification", TOKENS | {"dim": 16, "n_layers": 1, "n_heads": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        TOKENS
        | {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in SIDE.items()}
        | {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 32}
        | {"decoder_start_token_id": BOS, "classifier_proj_size": 8},
    ),
    "vit": ("ViTForImageClassification", VISION),
    "clip": ("CLIPModel", CAPTIONS | {"projection_dim": 8}),
    "siglip": ("SiglipModel", CAPTIONS),
    "llava": ("LlavaForConditionalGeneration", CHATS | {"vision_feature_layer": -1}),
    "idefics3": ("Idefics3ForConditionalGeneration", CHATS | {"pad_token_id": PAD}),
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        CHATS
        | {
            "text_config": CHATS["text_config"] | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
        },
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        CHATS
        | {
            "text_config": CHATS["text_config"] | {"head_dim": 8, "rope_scaling": {"mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 16}
            | {"num_heads": 2, "patch_size": 2, "num_position_embeddings": 9, "deepstack_visual_indexes": [0]},
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        CHATS
        | {"text_config": CHATS["text_config"] | {"head_dim": 8}, "vision_config": VISION | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 4, "boi_token_index": IMAGE_ID + 1, "eoi_token_index": IMAGE_ID + 2},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        CHATS
        | {
            "text_config": CHATS["text_config"]
            | {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 0},
            "vision_config": TOWER
            | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 1}
            | {"position_embedding_size": 70},
        }
        | {"boi_token_id": IMAGE_ID + 1, "eoi_token_id": IMAGE_ID + 2},
    ),
    "mistral3": ("Mistral3ForConditionalGeneration", CHATS | {"vision_config": TOWER | {"patch_size": 2}}),
}


def describe(folder, family, **changes):
    """Writes config.json alone, and returns the folder."""
    architecture, config = ARCHITECTURES[family]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": family, "architectures": [architecture]} | config | changes)
    )
    return folder
