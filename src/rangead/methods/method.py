"""What every method does: choose taps, and give each neuron its borders."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rangead.detector import Detector, Layout, Tap
from rangead.methods.budget import prune
from rangead.methods.views import typical

# Above any score that finite activations can get, for inputs whose activations are not.
CEILING = 1e4


class Method:
    """On its own, this is the paper's method: the score is the count of Eq. 1."""

    tail = 0.01  # the share of normal values past each border, unless the user gives one
    # A layer's input comes after the activation and the residual sum of the layer before it.
    watches_inputs = False
    takes_anomalies = False
    averages = False  # pooled taps give their mean beside their maximum
    # More taps than these, or more channels of a pooled one, cost time and add no accuracy.
    most_taps, widest_tap = 6, 2**62

    def choose[AnyTap: Tap](self, taps: Sequence[AnyTap], has_head: bool) -> list[AnyTap]:
        """The default taps, from all that can be watched, in running order."""
        if self.watches_inputs:  # the last layer's input and output always stay
            chosen = [*_spread_over_depth(taps[:-2], self.most_taps), *taps[-2:]]
        else:  # the paper watches hidden layers only
            chosen = _spread_over_depth(taps[:-1] if has_head and taps[1:] else taps, self.most_taps)
        return [replace(t, width=min(t.width, self.widest_tap)) if t.pooled else t for t in chosen]

    def prepare[AnyTap: Tap](self, taps: Sequence[AnyTap], max_neurons: int | None) -> tuple[AnyTap, ...]:
        """Chosen taps as this method reads them."""
        pruned = prune(taps, max_neurons)
        return tuple(replace(tap, averaged=self.averages and tap.pooled) for tap in pruned)

    def weigh(self, counting: Detector, rows: np.ndarray, known: np.ndarray, random: np.random.Generator) -> Detector:
        """Add to a detector that only counts, given a shuffled sample of normal rows, and any `known` anomalies."""
        return counting

    def weigh_patches(self, counting: Detector, rows: np.ndarray, random: np.random.Generator) -> Detector:
        """The same for a detector of single patches."""
        return counting


def counting_detector(
    taps: tuple[Tap, ...], rows: int, quantiles: np.ndarray, widening: float, rounding: float
) -> Detector:
    layout, magnitude = Layout(taps), np.abs(quantiles).max(axis=0)
    # A neuron near zero is a difference of large terms, and is rounded as they are.
    slack = rounding * (magnitude + typical_of_tap(magnitude, layout))
    slack += widening * (quantiles[1] - quantiles[0])
    borders = np.array([quantiles[0] - slack, quantiles[1] + slack], np.float32)
    return Detector(taps, rows, borders, np.ones_like(borders), (), None, layout.neurons)


def typical_of_tap(values: np.ndarray, layout: Layout) -> np.ndarray:
    """For each feature, what is typical of its tap."""
    sizes = np.empty_like(values)
    for span in filter(None, [*layout.peaks, *layout.means]):
        sizes[span] = typical(values[span])
    return sizes


def _spread_over_depth[AnyTap: Tap](taps: Sequence[AnyTap], count: int) -> list[AnyTap]:
    """The widest tap of each of `count` stretches of the model; the later one on a tie."""
    if len(taps) <= count:
        return list(taps)
    stretches = np.array_split(np.arange(len(taps)), count)
    return [taps[max(stretch.tolist(), key=lambda i: (taps[i].channels, i))] for stretch in stretches]
