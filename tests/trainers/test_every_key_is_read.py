"""A key that validates and that nothing reads would be an option accepted and ignored."""

import re
from pathlib import Path

import pytest

from easydel.infra.elarge_model.types import schema_keys
from tests.trainers.key_reads import Reads

PACKAGES = Path(__file__).parents[2] / "packages"
# The rest of elm declares and checks keys, and a run's fingerprint only copies them, which is not acting on them.
READERS = (
    "trainers/src/**/*.py",
    "inference/src/**/cli.py",
    "inference/src/**/engine.py",
    "inference/src/**/loading.py",
    "inference/src/**/host/*.py",
    "inference/src/**/harness/*.py",
    "models/src/easydel/infra/**/*.py",
    "elm/src/**/builders.py",
    "elm/src/**/exports.py",
    "elm/src/**/normalizer.py",
)
# The first only restates `quantization.model`. The second is read as `generation_size()`, which knows its default.
FOLDED_IN_BY_ELM = {"quantization.apply_quantization", "trainer.steps_per_generation"}


def sources():
    return [path.read_text("utf-8") for files in READERS for path in PACKAGES.glob(files) if path.stem != "fingerprint"]


def unread(texts):
    acting = {path for path, key in schema_keys().items() if not key.no_effect and not key.read_as}
    assert len(acting) > 100
    return acting - Reads(texts).paths - FOLDED_IN_BY_ELM


def test_every_key_is_read_or_declared_to_have_no_effect():
    assert unread(sources()) == set()


@pytest.mark.slow
def test_a_key_is_missed_when_only_its_namesake_is_still_read():
    cut = [re.sub(r"\balpha\b", "scale", text) if "add_lora(" in text else text for text in sources()]
    assert unread(cut) == {"trainer.lora.alpha"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(settings: Settings): return settings.trainer.alpha", {"trainer.alpha"}),
        ("def f(s: Settings): a = b = s.trainer; b.seed", {"trainer.seed"}),
        ("def f(lora: LoraSettings): return lora.alpha", {"trainer.lora.alpha"}),
        ("loader = resolve_config(path)['loader']\nprint(loader['cache_dir'])", {"loader.cache_dir"}),
        ("def f(s: Settings): return [one.weight for one in s.mixture.informs]", {"mixture.informs.weight"}),
        ("def f(s: Settings): g(s.reward_model)\ndef g(m: ModelSettings): m.tokenizer", {"reward_model.tokenizer"}),
        ("def f(s: Settings): return [getattr(s, one).task for one in ('model',)]", {"model.task"}),
        ("class A:\n  def f(self, s: Settings): self.t = s.trainer\n  def g(self): self.t.seed", {"trainer.seed"}),
        ("def f(s: Settings): g(**s.loader.to_dict())\ndef g(*, dtype, other): pass", {"loader.dtype"}),
        ("def f(s: Settings, other): other.seed; other['alpha']; FREE = ('seed',)", set()),
        ("def f(s: Settings): s.to_dict()['trainer']['seed'] = 1; raise ValueError(s.trainer.alpha)", set()),
    ],
)
def test_a_read_counts_for_its_own_path_alone(source, expected):
    assert Reads([source]).paths & schema_keys().keys() == expected
