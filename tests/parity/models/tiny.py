"""Sizes and inputs that the tests of encoders, encoder-decoders and vision-language models share."""

import numpy as np

from tests.parity.models import suite

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WHISPER = {
    "vocab_size": 67,
    "num_mel_bins": 8,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
    "max_source_positions": 10,
    "max_target_positions": 24,
    "classifier_proj_size": 12,
    "pad_token_id": 2,
    "bos_token_id": 2,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": [2, 5],
}


class Whisper(suite.Case):
    def load_reference(self, folder):
        """transformers builds the encoder's positions frozen, as ours are, but loading weights thaws them."""
        model = super().load_reference(folder)
        getattr(model, "model", model).encoder.embed_positions.requires_grad_(False)
        return model


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def clips(config):
    return {"input_features": 3 * noise(2, config.num_mel_bins, 2 * config.max_source_positions)}
