"""Where a step stands in its epoch, and intervals that are counted that way."""

import dataclasses
from typing import NamedTuple

from ..arguments import whole_number


class EpochPlace(NamedTuple):
    epoch: int  # from 0
    step: int  # from 1
    steps: int

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.step / self.steps


@dataclasses.dataclass(frozen=True)
class PerEpoch:
    """An interval: `times` in each epoch, evenly spaced, the last at its end. The data must have a length."""

    times: int = 1

    def __post_init__(self) -> None:
        whole_number("times", self.times)

    def is_due(self, place: EpochPlace | None) -> bool:
        if place is None:
            return False
        return place.step * self.times // place.steps > (place.step - 1) * self.times // place.steps
