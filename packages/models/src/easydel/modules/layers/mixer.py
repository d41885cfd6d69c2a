"""The half of a layer that passes information between tokens."""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from easydel.infra.base_module.flops import Counted
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden, Ids, PerSequence, Real

from .rotary import Angles
from .sharing import Sharing
from .state import FixedState, Offset, PagedState


class Where(NamedTuple):
    """Where the tokens of one call lie. Padding comes before a sequence's first token, or after a row's last."""

    positions: Ids  # in the token's own sequence: at 0, all that came before is to be forgotten
    segment_ids: Ids | None = None  # 0 is padding
    offset: Offset | None = None  # the place of a row's first token among the keys; None if there are none yet
    kv_segment_ids: Int[Array, "batch capacity"] | None = None  # 0 at the places that hold padding
    # The decoder sets these for each layer.
    window: Int[Array, ""] | int | None = None
    angles: Angles | None = None
    gain: Float[Array, ""] | float | None = None
    # For rotary scalings that depend on it: the length of each token's sequence. None is what the row has reached.
    lengths: Ids | None = None
    ahead: Ids | None = None  # how many later tokens each one sees too, as within an image
    sharing: Sharing = Sharing()  # A mixer that `reads_distinct` gets and gives only those tokens. The rest is plain.

    @classmethod
    def after(cls, held: PerSequence, counts: PerSequence, length: int) -> Self:
        """Rows of `length` that each start with `counts` real tokens, which follow the `held` ones of a state."""
        held, index = jnp.asarray(held), jnp.arange(length)
        return cls(held[:, None] + index, (index < jnp.asarray(counts)[:, None]).astype(jnp.int32), held)

    @property
    def real(self) -> Real:
        return jnp.ones(self.positions.shape, bool) if self.segment_ids is None else self.segment_ids != 0

    @property
    def ends(self) -> PerSequence:
        """The index that follows each row's last real token, or 0 if it has none."""
        return (self.real * (jnp.arange(self.positions.shape[1]) + 1)).max(1)

    @property
    def documents(self) -> Ids:
        """Segment ids that change wherever a position is 0, even in a call that was given none."""
        return jnp.where(self.real, 1 + (self.positions == 0).cumsum(1), 0)

    def inherited(self, state: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        """A fixed state as each row's first real token finds it: empty, if that token starts a sequence."""
        first = jnp.take_along_axis(self.positions, self.real.argmax(1)[:, None], 1)
        return jnp.where(first.reshape(-1, *[1] * (state.ndim - 1)) > 0, state, 0)


class Mixer(Counted):
    """A subclass declares its `state` in its constructor, and implements `extend`."""

    state: PagedState | FixedState | tuple[PagedState | FixedState, ...]

    def extend(self, x: Hidden, state: Any, where: Where) -> tuple[Hidden, Any]:
        """Reads packed rows, prompts or single tokens. Returns their outputs, and the state after the real ones."""
        raise NotImplementedError

    @property
    def paged_state(self) -> PagedState | FixedState | tuple[PagedState | FixedState, ...] | None:
        """The state for an engine, which gives `extend` an `InPages` for each `PagedState`. None if it takes none."""
        return None if any(isinstance(part, PagedState) for part in jax.tree.leaves(self.state)) else self.state

    def new_state(self, batch: int, capacity: int, runtime: Runtime) -> Any:
        return jax.tree.map(lambda declared: declared.empty(batch, capacity, runtime), self.state)


class MixerSpec(Protocol):
    def build(self, width: int, runtime: Runtime) -> Mixer: ...
