"""What the preference methods have in common: their packing, and what they report of each side."""

import math

import jax

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings
from easydel.modules.decoder.tasks import DecoderModule
from easydel.trainers.data.batching.packed_pairs import Packing
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.base import Batch, Method, Model, SettingsType, Term, over_rows


class PreferenceMethod(Method[SettingsType, Model]):
    dropout = False
    side_metrics: tuple[str, ...] = ("chosen_reward", "rejected_reward", "chosen_logprob", "rejected_logprob")

    def __init__(self, settings: SettingsType, kind: str | None = None) -> None:
        super().__init__(settings, kind)
        if _is_built_in(self):
            self.metrics = (*self.metrics, *self.side_metrics)


def _is_built_in(method: Method) -> bool:
    """A subclass with a loss or host nodes of its own gets plain batches, and reports only the metrics it names."""
    steps = method.terms, method.consult, method.add_host_nodes
    ours = (step.__module__.startswith("easydel.trainers.") for step in steps)
    return isinstance(method, PreferenceMethod) and all(ours)


def packing_of(settings: Settings, method: Method, model: EasyDeLBaseModule) -> Packing | None:
    """Packing changes rounding, so a run from before edition 3 of the data rules goes on without it."""
    mixture, trainer = settings.mixture, settings.trainer
    wanted = mixture.rules not in (1, 2) if mixture.pack_tokens is None else mixture.pack_tokens
    able = isinstance(model, DecoderModule) and model.shares_prefixes(trainer.max_length)
    if not (wanted and able and _is_built_in(method)) or trainer.built_in("neftune_noise_alpha"):
        if mixture.pack_tokens and trainer.method_traits.packs:
            raise ValueError(
                "mixture.pack_tokens: pairs can't be packed with sequence parallelism, NEFTune, a rotary scaling that "
                "depends on their length, a model that is no decoder, or a plug-in's own code; leave it unset"
            )
        return None
    sizes = model.mesh.shape if model.mesh else {}
    return Packing(math.prod(sizes.get(axis, 1) for axis in model.runtime.mesh_axes("batch")), method.kind != "pairs")


def by_side(valid: jax.Array, **values: jax.Array) -> dict[str, Term]:
    """The terms `chosen_NAME` and `rejected_NAME`, from values [pairs, 2]."""
    sides = list(enumerate(("chosen", "rejected")))
    return {f"{side}_{name}": over_rows(value[:, n], valid) for name, value in values.items() for n, side in sides}


def chosen_cross_entropy(logprobs: jax.Array, batch: Batch) -> Term:
    return -logprobs[:, 0].sum(), (batch["targets"][:, 0] != IGNORED).sum()


def difference(values: jax.Array) -> jax.Array:
    return values[:, 0] - values[:, 1]


def logistic(margin: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """The cross-entropy of a preference, of which a share `smoothing` is taken as flipped."""
    return (1 - smoothing) * jax.nn.softplus(-margin) + smoothing * jax.nn.softplus(margin)
