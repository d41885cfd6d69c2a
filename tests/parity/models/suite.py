"""The comparisons with transformers that every family passes.

A family joins with one `Case`, in the `FAMILIES` of any test file of this folder.
"""

import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from easydel.modules import load_model
from tests.parity.models import gradients

TOLERANCE = {"atol": 1e-4, "rtol": 0}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}  # torch's grouped product refuses odd sizes


def padded_text(config, rows=2, length=12):
    """Token ids, with the last row padded on the right."""
    ids = np.random.default_rng(0).integers(3, config.get_text_config().vocab_size, (rows, length))
    mask = np.ones_like(ids)
    if rows > 1:
        ids[-1, -3:], mask[-1, -3:] = config.get_text_config().pad_token_id or 0, 0
    return {"input_ids": ids, "attention_mask": mask}


def left_padded_text(config):
    return {name: value[:, ::-1].copy() for name, value in padded_text(config).items()}


@dataclass(frozen=True)
class Case:
    """A tiny random model that transformers makes and saves."""

    model_type: str
    config: dict
    auto: str = "AutoModelForCausalLM"
    output: str = "logits"
    inputs: Callable = padded_text  # from transformers' config to NumPy arrays
    prompts: Callable | None = None  # the same, for a model that generates
    saved: dict = field(default_factory=dict)  # changes to config.json once it is saved; None removes a key
    published: dict = field(default_factory=dict)  # the config of a released size, if transformers' defaults are none
    picture: Callable | None = None  # from a seed to the ids that stand for an image, and a processor's arrays for it

    def save(self, folder):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.model_type, **json.loads(json.dumps(self.config)))
        model = getattr(transformers, self.auto).from_config(config)
        with torch.no_grad():
            # Norms and biases start at 1 and 0, which would hide a mistake in them.
            for tensor in {t.data_ptr(): t for t in model.state_dict().values() if t.is_floating_point()}.values():
                tensor.add_(0.1 * torch.randn_like(tensor))
        model.save_pretrained(folder)
        values = json.loads((folder / "config.json").read_text())
        values = {
            key: value for key, value in (values | self.saved).items() if value is not None or key not in self.saved
        }
        (folder / "config.json").write_text(json.dumps(values))

    def load_reference(self, folder):
        auto = getattr(transformers, self.auto)
        model, report = auto.from_pretrained(folder, **PLAIN, output_loading_info=True)
        assert not any(report.values()), report
        return model


def tensors(inputs):
    return {name: torch.from_numpy(value) for name, value in inputs.items()}


def families():
    """The cases of all test files. Call it once those can be imported, as from `pytest_generate_tests`."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        for name, case in getattr(importlib.import_module(f"{__package__}.{path.stem}"), "FAMILIES", {}).items():
            if isinstance(case, Case) and case not in found.values():
                found[f"{name}-{case.auto}" if name in found else name] = case
    return found


def sampled(cases, quick):
    """The cases as parameters, of which all but those named in `quick` are slow."""
    return [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow) for name, case in cases.items()
    ]


def made(case, folder):
    """What the checks take: the case, its folder, transformers' model and ours."""
    case.save(folder)
    return case, folder, case.load_reference(folder), load_model(folder)


def each(cases, slow=()):
    """A fixture of what `made` gives, for each item of `cases`."""

    @pytest.fixture(scope="module", params=sampled(cases, cases.keys() - set(slow)))
    def pair(request, tmp_path_factory):
        return made(request.param, tmp_path_factory.mktemp("model"))

    return pair


def real_positions(output, inputs):
    """1 where an output belongs to a real token, 0 at padding; it broadcasts against `output`."""
    mask = inputs.get("attention_mask")
    per_token = mask is not None and output.ndim == 3 and "decoder_input_ids" not in inputs
    return mask[..., None].astype(np.float32) if per_token else np.float32(1)


def check_outputs(pair):
    case, _, reference, model = pair
    inputs = case.inputs(reference.config)
    expected = getattr(reference(**tensors(inputs)), case.output).detach().numpy()
    real = real_positions(expected, inputs)
    np.testing.assert_allclose(np.asarray(getattr(model(**inputs), case.output)) * real, expected * real, **TOLERANCE)


def check_outputs_and_gradients(pair, scratch, differentiate=gradients.differentiate):
    case, _, reference, model = pair
    inputs = case.inputs(reference.config)
    expected = getattr(reference(**tensors(inputs)), case.output)
    real = real_positions(expected, inputs)
    direction = np.random.default_rng(1).standard_normal(expected.shape, np.float32) * real / expected.numel() ** 0.5
    reference.zero_grad()
    (expected * torch.from_numpy(direction)).sum().backward()
    output = differentiate(model, inputs, case.output, direction, scratch)
    np.testing.assert_allclose(output * real, expected.detach().numpy() * real, **TOLERANCE)
    ours = dict(case.load_reference(scratch).named_parameters())
    for name, parameter in reference.named_parameters():
        if name.startswith(("model.audio_tower.", "model.embed_audio.")):  # Gemma 4's only pass through.
            assert parameter.grad is None and torch.equal(ours[name], parameter), name
        elif parameter.requires_grad:
            wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            np.testing.assert_allclose(ours[name].detach(), wanted, err_msg=name, **TOLERANCE)


def check_export(pair, scratch):
    case, folder, reference, model = pair
    model.save_pretrained(scratch)
    original, exported = load_file(folder / "model.safetensors"), load_file(scratch / "model.safetensors")
    assert exported.keys() == original.keys()
    for name, tensor in original.items():
        np.testing.assert_array_equal(exported[name], tensor, err_msg=name, strict=True)
    reloaded, inputs = case.load_reference(scratch), tensors(case.inputs(reference.config))
    assert reloaded.config.architectures == [type(reference).__name__]
    assert torch.equal(getattr(reloaded(**inputs), case.output), getattr(reference(**inputs), case.output))


def check_greedy_tokens(pair, **settings):
    case, _, reference, model = pair
    prompts, settings = case.prompts(reference.config), {"max_new_tokens": 10, "do_sample": False} | settings
    expected = reference.generate(**tensors(prompts), **settings)
    np.testing.assert_array_equal(model.generate(**prompts, **settings), expected)
