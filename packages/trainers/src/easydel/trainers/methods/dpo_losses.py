"""DPO's losses on a pair, from the log-probabilities [pairs, 2] that the model and its reference give the replies."""

import math

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, relu, sigmoid, softplus

from easydel.infra.elarge_model.methods.preferences import DPOSettings
from easydel.trainers.methods.pairs import difference, logistic

_LARGEST_EXPONENT = 80.0  # that float32 holds with room to spare


def pair_losses(
    name: str, settings: DPOSettings, gains: jax.Array, reference: jax.Array, lengths: jax.Array, valid: jax.Array
) -> jax.Array:
    """`gains` are the model's log-probabilities less the reference's."""
    beta, smoothing, scores = settings.beta, settings.label_smoothing, _scores(settings, gains)
    margin, (chosen, rejected) = beta * difference(scores), beta * gains.T
    match name:
        case "sigmoid":
            return logistic(margin, smoothing)
        case "sigmoid_norm":
            return logistic(beta * difference(scores / lengths))
        case "hinge":
            return relu(1 - margin)
        case "ipo":
            return (difference(scores / lengths) - 1 / (2 * beta)) ** 2
        case "exo_pair":  # The KL divergence from the model's preference to the smoothed label.
            outcomes = (margin, 1 - smoothing), (-margin, smoothing)
            return jnp.add(*(sigmoid(x) * (log_sigmoid(x) - math.log(share)) for x, share in outcomes))
        case "robust":
            return ((1 - smoothing) * softplus(-margin) - smoothing * softplus(margin)) / (1 - 2 * smoothing)
        case "udpo":
            odds = smoothing / (1 - smoothing)
            likelihood = jnp.logaddexp(log_sigmoid(margin), jnp.log(odds) + log_sigmoid(-margin))
            return -likelihood * (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
        case "discopop":  # In one exponential, the second part can't overflow where its share vanishes.
            blend = margin / settings.discopop_tau
            return sigmoid(-blend) * softplus(-margin) + jnp.exp(log_sigmoid(blend) - margin)
        case "nca_pair":
            return softplus(-chosen) + (softplus(chosen) + softplus(rejected)) / 2
        case "bco_pair":
            return softplus(-chosen) + softplus(rejected)
        case "sppo_hard":
            return ((chosen - 0.5) ** 2 + (rejected + 0.5) ** 2) / beta**2
        case "apo_zero":
            return sigmoid(-chosen) + sigmoid(rejected)
        case "apo_down":
            return sigmoid(chosen) + sigmoid(rejected - chosen)
        case "aot":
            ours, theirs = (_sorted(difference(logprobs), valid) for logprobs in (gains + reference, reference))
            return logistic(beta * (ours - theirs), smoothing)
        case "aot_unpaired":
            return logistic(_sorted(chosen, valid) - _sorted(rejected, valid), smoothing)
    raise ValueError(f"DPO has no loss {name!r} on a pair.")


def _scores(settings: DPOSettings, gains: jax.Array) -> jax.Array:
    """The derivative of the f-divergence at each ratio of probabilities."""
    power = settings.f_alpha_divergence_coef - 1
    match settings.f_divergence_type:
        case "forward_kl":
            power = -1.0
        case "js_divergence":
            return math.log(2) + log_sigmoid(gains)
        case "reverse_kl" | None:
            power = 0.0
    return gains if abs(power) < 1e-6 else jnp.expm1(jnp.minimum(power * gains, _LARGEST_EXPONENT)) / power


def _sorted(values: jax.Array, valid: jax.Array) -> jax.Array:
    """Rows that only pad a batch are its last, and stay so."""
    return values[jnp.argsort(jnp.where(valid > 0, values, jnp.inf))]
