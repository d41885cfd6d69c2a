"""Every rotary scaling, in both spellings."""

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

from easydel.infra.factory import registry
from easydel.modules import load_model
from tests.parity.models import suite
from tests.parity.models.test_decoders import decoder, version_4

ORIGINAL = {"original_max_position_embeddings": 128}
FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(1, 9, 16).tolist()}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0} | ORIGINAL,
    {"rope_type": "yarn", "factor": 2.0} | ORIGINAL,
    {"rope_type": "yarn", "factor": 2.0, "truncate": False, "beta_fast": 8, "attention_factor": 0.9} | ORIGINAL,
    {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7, "mscale_all_dim": 1.2} | ORIGINAL,
    {"rope_type": "longrope"} | FACTORS | ORIGINAL,
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_tables(scaling, version):
    values = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 256}
    if version == 4:
        old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
        values |= {"rotary_emb_base": 5e4, "rotary_pct": 0.5, "rope_scaling": old}
    else:
        values["rope_parameters"] = scaling | {"rope_theta": 5e4, "partial_rotary_factor": 0.5}
    config = registry.get_config("gpt_neox")(**values)
    for written in (values, config.exported()):
        reference = GPTNeoXRotaryEmbedding(transformers.GPTNeoXConfig.from_dict(written))
        for length in (100, 300):
            positions = np.arange(length - 50, length)[None]
            expected = reference(torch.zeros(1), torch.from_numpy(positions))
            ours = jax.jit(config.rotary_spec(0).angles)(positions, np.full_like(positions, length))
            np.testing.assert_allclose(ours, np.stack(expected)[..., :16], atol=1e-4)


LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
BY_LENGTH = {
    "dynamic": decoder("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
    "longrope": decoder(
        "phi3", version_4(rope_scaling=LONGROPE, partial_rotary_factor=0.75, original_max_position_embeddings=8)
    ),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_a_scaling_follows_each_sequence_not_its_batch(name, tmp_path):
    case = BY_LENGTH[name]
    case.save(tmp_path)
    model = load_model(tmp_path)
    long, short = np.arange(3, 15)[None], np.arange(20, 25)[None]

    def alone(ids):
        return case.load_reference(tmp_path)(torch.from_numpy(ids)).logits.detach()

    packed = model(np.hstack([long, short]), segment_ids=[[1] * 12 + [2] * 5]).logits
    np.testing.assert_allclose(packed, np.hstack([alone(long), alone(short)]), **suite.TOLERANCE)

    # The short prompt passes the limit while it generates.
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "repetition_penalty": 1.5}
    padded = np.vstack([long, np.pad(short, ((0, 0), (7, 0)))])
    for row, ids in zip(model.generate(padded, padded != 0, **settings), (long, short), strict=True):
        expected = case.load_reference(tmp_path).generate(torch.from_numpy(ids), **settings)
        np.testing.assert_array_equal(row[-12:], expected[0, -12:])

    model.save_pretrained(tmp_path / "export")
    exported = case.load_reference(tmp_path / "export")
    assert torch.equal(exported(torch.from_numpy(long)).logits, alone(long))
