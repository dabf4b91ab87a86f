"""What is watched, and where each neuron sits in a row of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rangead.format.schema import stored


@stored("tap")
@dataclass(frozen=True)
class Tap:
    """One watched value of a model. A neuron is one of its channels."""

    name: str
    channels: int
    width: int  # the leading channels that are watched; fewer than `channels` after pruning
    pooled: bool = False  # it has positions (pixels, tokens, time steps), and gives their maximum
    averaged: bool = False  # it gives their mean too
    # The largest of the "logits" is the predicted class; "residual" is a token's own state; an "embedding" is
    # the output of a model that has no head; a "message" is the mean of the states of its tokens.
    # The others are a series' kinds of misfit, as `series/patterns.py` has them.
    role: Literal[
        "hidden", "logits", "residual", "embedding", "message",
        "forecast", "reading", "shape", "level", "calendar", "stuck",
    ] = "hidden"  # fmt: skip

    def __post_init__(self) -> None:
        if not 0 < self.width <= self.channels or self.averaged > self.pooled:
            raise ValueError(f"{self.name} cannot watch {self.width} of {self.channels} channels")

    def plain(self) -> Tap:
        """Without what a subclass adds about where it lies."""
        return Tap(self.name, self.channels, self.width, self.pooled, self.averaged, self.role)


@stored("skipped")
@dataclass(frozen=True)
class Skipped:
    """A layer or a column that is not watched."""

    name: str
    reason: str


class Layout:
    """A row of features: every tap's maxima, then the means of those that give them."""

    def __init__(self, taps: Sequence[Tap]) -> None:
        self.taps, self.size = tuple(taps), 0
        self.peaks = [self._take(tap.width) for tap in taps]
        self.neurons = self.size
        self.means = [self._take(tap.width) if tap.averaged else None for tap in taps]

    def _take(self, width: int) -> slice:
        self.size += width
        return slice(self.size - width, self.size)
