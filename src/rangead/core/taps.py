"""What is watched, and where each neuron sits in a row of features."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

# More taps than these cost time and add no accuracy.
INPUT_TAPS, OUTPUT_TAPS = 8, 6
# The same goes for more channels of one tap, such as a logit for every word of a vocabulary.
WIDEST_TAP = 4096


@dataclass(frozen=True)
class Tap:
    """One watched value of a model. A neuron is one of its channels."""

    name: str
    channels: int
    width: int  # the leading channels that are watched; fewer than `channels` after pruning
    pooled: bool = False  # it has positions (pixels, tokens, time steps) to pool over
    # Or "logits", whose largest value is the predicted class, or "residual", a token's own state.
    role: str = "hidden"

    def __post_init__(self) -> None:
        if not 0 < self.width <= self.channels:
            raise ValueError(f"{self.name} cannot watch {self.width} of {self.channels} channels")

    def plain(self) -> "Tap":
        """Without what a subclass adds for one framework."""
        return Tap(self.name, self.channels, self.width, self.pooled, self.role)


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


AnyTap = TypeVar("AnyTap", bound=Tap)


class Layout:
    """A row of features: every tap's maxima, then (optionally) the pooled taps' means."""

    def __init__(self, taps: Sequence[Tap], means: bool) -> None:
        self.taps = tuple(taps)
        self.peaks: list[slice] = []
        self.means: list[slice | None] = []
        self.size = 0
        for tap in taps:
            self.peaks.append(self._take(tap.width))
        self.neurons = self.size
        for tap in taps:
            self.means.append(self._take(tap.width) if means and tap.pooled else None)

    def _take(self, width: int) -> slice:
        self.size += width
        return slice(self.size - width, self.size)


def choose_taps(
    taps: Sequence[AnyTap], by_input: bool, reused: bool = False
) -> tuple[list[AnyTap], list[Skipped]]:
    """The default taps, from the inputs or the outputs of a model's layers in running order."""
    skipped = []
    if by_input:  # the last layer's input and output always stay
        chosen = [*_spread_over_depth(taps[:-2], INPUT_TAPS), *taps[-2:]]
    else:
        if len(taps) > 1 and not taps[-1].pooled and not reused:
            taps, skipped = (
                taps[:-1],
                [Skipped(taps[-1].name, "the paper watches hidden layers, not the head")],
            )
        chosen = _spread_over_depth(taps, OUTPUT_TAPS)
    skipped += left_out(taps, chosen)
    if by_input:
        chosen = [
            replace(tap, width=min(tap.width, WIDEST_TAP)) if tap.pooled else tap for tap in chosen
        ]
    return chosen, skipped


def left_out(taps: Iterable[Tap], chosen: Container[Tap]) -> list[Skipped]:
    reason = "left out for speed; layers= can add it"
    return [Skipped(tap.name, reason) for tap in taps if tap not in chosen]


def _spread_over_depth(taps: Sequence[AnyTap], count: int) -> list[AnyTap]:
    """The widest tap of each of `count` stretches of the model; the later one on a tie."""
    if len(taps) <= count:
        return list(taps)
    stretches = np.array_split(np.arange(len(taps)), count)
    return [taps[max(stretch, key=lambda i: (taps[i].channels, i))] for stretch in stretches]


def share_out(sizes: Sequence[int], budget: int) -> list[int]:
    """Split a budget evenly; what a small claimant cannot use goes to the larger ones."""
    shares = [0] * len(sizes)
    for done, index in enumerate(np.argsort(sizes, kind="stable")):
        shares[index] = min(sizes[index], budget // (len(sizes) - done))
        budget -= shares[index]
    return shares


def prune(taps: Sequence[AnyTap], max_neurons: int | None) -> list[AnyTap]:
    """Keep each tap's leading channels.

    Training does not order channels, so these are a fair sample, and the rest is never read.
    """
    if max_neurons is None:
        return list(taps)
    sizes = [tap.width for tap in taps]
    # The last hidden layer is where a new class shows, so it is served first.
    last = max((i for i, tap in enumerate(taps) if tap.role == "hidden"), default=0)
    first_share = min(sizes[last], max_neurons // 3)
    sizes[last] -= first_share
    widths = share_out(sizes, max_neurons - first_share)
    widths[last] += first_share
    return [replace(tap, width=width) for tap, width in zip(taps, widths, strict=True) if width]
