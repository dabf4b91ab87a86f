"""The temporal network's first layer: causal filters over each sensor's recent readings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rangead.format.schema import stored
from rangead.kernels.threads import kernel

# In steps. They were chosen on benchmarks, as docs/benchmarks.md says.
MEAN_SPANS, NOISE_SPANS = (8, 32, 96), (24, 96)
WINDOW = max(MEAN_SPANS + NOISE_SPANS) + 1
LONGEST_SPAN = 2**16  # that a file may ask for, since each step sums its span afresh
# A sensor whose readings correlate with time more than this is trending.
TREND = 0.97
# Wander is measured between this many parts of the history. Blur is in a filter's own deviations.
WANDER_BLOCKS, BLUR, MOST_BLUR = 4, 4, 1.5


@stored("filters")
@dataclass(frozen=True)
class Filters:
    noise: np.ndarray  # each sensor's usual change in a step
    trending: np.ndarray  # a sensor that kept rising or falling is read against its recent level
    mean_spans: tuple[int, ...] = MEAN_SPANS
    noise_spans: tuple[int, ...] = NOISE_SPANS

    def __post_init__(self) -> None:
        spans = (self.mean_spans, self.noise_spans)
        if len(self.noise) != len(self.trending) or not all(0 < min(s) <= max(s) <= LONGEST_SPAN for s in spans):
            raise ValueError("the filters do not fit together")

    @cached_property
    def window(self) -> int:
        return max(self.mean_spans + self.noise_spans) + 1

    @cached_property
    def suffixes(self) -> list[str]:
        means = [f" (mean of {span})" for span in self.mean_spans]
        return ["", " (step)", *means, *(f" (noise over {span})" for span in self.noise_spans)]

    def apply(self, lines: np.ndarray, steps: np.ndarray, history: np.ndarray) -> np.ndarray:
        """`[step, sensor * filter]` from `lines[sensor]`. Each of `steps` looks back its `history` at most.

        Every sum is taken afresh, so a step gets the same bits from a file and from a live buffer.
        """
        out = np.empty((len(steps), len(self.noise), len(self.suffixes)))
        _filter(lines, steps, history, (self.noise, self.trending, self.mean_spans, self.noise_spans), out)
        return out.reshape(len(out), len(self.noise) * len(self.suffixes))

    def names(self, sensors: list[str]) -> list[str]:
        pairs = zip(sensors, self.trending.tolist(), strict=True)
        return [name + " less its level" * trends + suffix for name, trends in pairs for suffix in self.suffixes]


def learn_filters(readings: np.ndarray, steps: np.ndarray) -> Filters:
    """From these steps of the readings alone."""
    steps = steps[steps > 0][:50_000]
    values, before = (np.ma.masked_invalid(readings[at]) for at in (steps, steps - 1))
    time = (steps - steps.mean()) / steps.std()
    correlation = ((values - values.mean(axis=0)) * time[:, None]).mean(axis=0) / values.std(axis=0)
    return Filters(np.ma.filled(abs(values - before).mean(axis=0), 0), abs(correlation.filled(0)) > TREND)


def add_wander(raw: np.ndarray, steps: np.ndarray, sensors: int, random: np.random.Generator) -> None:
    """Shift the filters' outputs at random, in place, for these training steps in time order.

    A short history holds few independent windows, so a level that wandered during it will go on
    to values that it never had. Shifts grow with that wander, and fade as the history grows.
    """
    size = len(spans := np.array([0, 0, *MEAN_SPANS, *NOISE_SPANS]))
    levels, noises = [0, *range(2, 2 + len(MEAN_SPANS))], list(range(-len(NOISE_SPANS), 0))
    doubt = np.sqrt(sensors * size * WINDOW / len(steps))
    # Each slow filter is also blurred on its own, since its few values correlate by chance.
    blur = np.minimum(MOST_BLUR, BLUR * spans * np.sqrt(sensors) / len(steps))
    for start in range(0, sensors * size, size):
        outputs = np.ma.masked_invalid(raw[steps, start : start + size], copy=False)
        blocks = np.ma.stack([block.mean(axis=0) for block in np.array_split(outputs, WANDER_BLOCKS)])
        wander, spread = blocks.std(axis=0).filled(0), outputs.std(axis=0).filled(0) + 1e-30
        shifts = blur * spread * random.standard_normal(outputs.shape)
        # Noise comes in bursts, which are no wander, so only a very short history gets its full shift.
        for filters, whole, gain in ((levels, 0, doubt), (noises, -1, min(doubt, doubt**2 / 4))):
            slow = wander[filters[0]]
            reach = gain * slow * min(1, slow / spread[whole]) ** 3
            shifts[:, filters] += reach * random.standard_normal((len(steps), 1))
        raw[steps, start : start + size] += shifts


def history_lengths(moments: np.ndarray, longest_gap: float) -> np.ndarray:
    """For each step, the steps since the start or since the latest longer gap."""
    steps, restarts = np.arange(len(moments)), np.diff(moments, prepend=-np.inf) > longest_gap
    return steps - np.maximum.accumulate(np.where(restarts, steps, 0))


@kernel
def _filter(lines: np.ndarray, steps: np.ndarray, history: np.ndarray, filters: Any, out: np.ndarray) -> None:
    noise, trending, means, noises = filters
    for sensor in range(len(lines)):
        line = lines[sensor]
        for row in range(len(steps)):
            outputs, step, reach = out[row, sensor], steps[row], history[row]
            change = line[step] - line[step - 1] if reach else 0.0
            outputs[0], outputs[1] = line[step], change if np.isfinite(change) else 0.0
            total, count, back = 0.0, 0, 0
            for index, span in enumerate(means):
                while back < min(span, reach + 1):
                    if np.isfinite(line[step - back]):
                        total, count = total + line[step - back], count + 1
                    back += 1
                outputs[2 + index] = total / count if count else np.nan
            if trending[sensor]:
                level = outputs[1 + len(means)]
                outputs[0] -= level
                outputs[2 : 2 + len(means)] -= level
            total, back = 0.0, 0
            for index, span in enumerate(noises):
                while back < span:  # where history is lacking, the usual noise stands in
                    change = abs(line[step - back] - line[step - back - 1]) if back < reach else np.nan
                    total += change if np.isfinite(change) else noise[sensor]
                    back += 1
                outputs[2 + len(means) + index] = total / span
