"""Closed sets of options, as enums and as literal types."""

from enum import Enum
from typing import Final, Literal, Self


class Choice(str, Enum):  # noqa: UP042 - the API fixes these bases, and StrEnum prints differently
    """A string enum that parses a member's value or name in any letter case, with `-` and `_` alike."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str):
            return None
        wanted = fold(value)
        return next((member for member in cls if wanted in (fold(member.value), fold(member.name))), None)


def fold(spelling: str) -> str:
    """The form in which two spellings of one option compare equal."""
    return spelling.strip().lower().replace("-", "_")


class EasyDeLOptimizers(Choice):
    """Update rules."""

    ADAFACTOR = "adafactor"
    ADAMW = "adamw"
    LION = "lion"
    MARS = "mars"
    MUON = "muon"
    QUAD = "quad"
    RMSPROP = "rmsprop"
    SKEW = "skew"


class EasyDeLSchedulers(Choice):
    """What the learning rate does after warm-up. `NONE` holds it constant."""

    COSINE = "cosine"
    LINEAR = "linear"
    NONE = "None"


class EasyDeLGradientCheckPointers(Choice):
    """Which activations the backward pass keeps, named after `jax.checkpoint_policies`. `NONE` recomputes nothing."""

    CHECKPOINT_DOTS = "checkpoint_dots"
    CHECKPOINT_DOTS_WITH_NO_BATCH_DMIS = "checkpoint_dots_with_no_batch_dims"
    DOTS_SAVEABLE = "dots_saveable"
    DOTS_WITH_NO_BATCH_DIMS_AVAILABLE = "dots_with_no_batch_dims_saveable"
    EVERYTHING_SAVEABLE = "everything_saveable"
    NONE = ""
    NOTHING_SAVEABLE = "nothing_saveable"
    SAVE_ANYTHING_EXCEPT_THESE_NAMES = "save_anything_except_these_names"
    SAVE_ANY_NAMES_BUT_THESE = "save_any_names_but_these"
    SAVE_FROM_BOTH_POLICIES = "save_from_both_policies"
    SAVE_ONLY_THESE_NAMES = "save_only_these_names"


class EasyDeLPlatforms(Choice):
    """What a kernel is written in: plain JAX runs anywhere, Pallas on TPUs, Triton on GPUs."""

    JAX = "jax"
    PALLAS = "pallas"
    TRITON = "triton"


class EasyDeLBackends(Choice):
    """Kinds of device. `TT` is Tenstorrent, through its JAX plug-in."""

    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"
    TT = "tt"


AVAILABLE_OPTIMIZERS = Literal["adafactor", "adamw", "lion", "mars", "muon", "quad", "rmsprop", "skew"]
AVAILABLE_SCHEDULERS = Literal["cosine", "linear", "none"]
AVAILABLE_SPARSE_MODULE_TYPES = Literal["bcoo", "bcsr", "coo", "csr"]
AVAILABLE_GRADIENT_CHECKPOINTS = Literal[
    "",
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
    "save_anything_except_these_names",
    "save_any_names_but_these",
    "save_from_both_policies",
    "save_only_these_names",
]
# The activations that models tag, for the policies that go by name.
AVAILABLE_GRADIENT_CHECKPOINT_TARGETS = Literal[
    "attn_query",
    "attn_key",
    "attn_value",
    "attn_context",
    "attn_output",
    "mlp_gate",
    "mlp_up",
    "mlp_down",
    "moe_router_logits",
    "moe_output",
    "layer_output",
]
# The kernels package maps each name to an implementation, or refuses it with the reason.
AVAILABLE_ATTENTION_MECHANISMS = Literal[
    "auto",
    "vanilla",
    "blockwise",
    "sdpa",
    "cudnn",
    "flash_attn2",
    "cuda_flash_attn2",
    "splash",
    "blocksparse",
    "ring",
    "autoregressive_decodeattn",
    "page_attention",
    "paged_flash_attention",
    "ragged_page_attention_v2",
    "ragged_page_attention_v3",
    "unified_attention",
]
DEFAULT_ATTENTION_MECHANISM: Final = "auto"
