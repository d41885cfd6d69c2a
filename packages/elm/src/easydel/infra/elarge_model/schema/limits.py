"""The most that each size or count may be. Past these a run would overflow, or hang before it could say so."""

from ..problems import Findings
from ..values import lookup
from .settings import Settings

_TOKENS, _ROWS, _STEPS = 2**24, 10**8, 10**15
LIMITS = {
    "trainer.max_length": _TOKENS,
    "trainer.max_prompt_length": _TOKENS,
    "trainer.max_completion_length": _TOKENS,
    "trainer.sample_max_new_tokens": _TOKENS,
    "trainer.total_batch_size": _ROWS,
    "trainer.eval_batch_size": _ROWS,
    "trainer.gradient_accumulation_steps": 2**14,
    "trainer.num_return_sequences": 2**16,
    "trainer.max_training_steps": _STEPS,
    "trainer.warmup_steps": _STEPS,
    "trainer.num_train_epochs": _STEPS,
    "trainer.top_k": 2**31 - 1,
    "trainer.temperature": 10**6,
    "trainer.lora.rank": 2**16,
    "quantization.block_size": 2**20,
    "sharding.axis_dims": 2**20,
    "sharding.dcn_axis_dims": 2**20,
}


def check_limits(settings: Settings, found: Findings, stored: bool) -> None:
    """A run folder's config stays readable, whatever the release that wrote it allowed."""
    for path, limit in LIMITS.items():
        value = lookup(settings, path)
        if any(isinstance(one, int | float) and one > limit for one in (value if type(value) is tuple else [value])):
            (found.obstacle if stored else found.error)(path, f"is above the limit of {limit:,}")
