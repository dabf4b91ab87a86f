"""The network's first layer: causal filters over each sensor's recent readings."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rangead.format.schema import stored
from rangead.kernels.threads import counting_kernel, kernel
from rangead.series.fleet import Fleet, Lines, allow

# In steps. They were chosen on benchmarks, as docs/benchmarks.md says.
MEAN_SPANS, NOISE_SPANS = (8, 32, 96), (24, 96)
WINDOW = max(MEAN_SPANS + NOISE_SPANS) + 1
LONGEST_SPAN = 2**16  # that a file may ask for, since each step sums its span afresh


@stored("filters")
@dataclass(frozen=True)
class Filters:
    noise: np.ndarray  # each sensor's usual change in a step
    mean_spans: tuple[int, ...] = MEAN_SPANS
    noise_spans: tuple[int, ...] = NOISE_SPANS
    # Unless empty, ordinary outputs that the network reads where it lacks a history, so that only patterns judge.
    ordinary: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        in_range = all(0 < min(spans) <= max(spans) <= LONGEST_SPAN for spans in (self.mean_spans, self.noise_spans))
        if not in_range or len(self.ordinary) not in (0, len(self.noise) * len(self.suffixes)):
            raise ValueError("the filters do not fit together")

    @cached_property
    def window(self) -> int:
        return max(self.mean_spans + self.noise_spans) + 1

    @cached_property
    def suffixes(self) -> list[str]:
        means = [f" (mean of {span})" for span in self.mean_spans]
        return ["", " (step)", *means, *(f" (noise over {span})" for span in self.noise_spans)]

    @property
    def of_level(self) -> dict[int, int]:
        """For each span, the filter that gives the mean over it."""
        return {1: 0} | {span: 2 + index for index, span in enumerate(self.mean_spans)}

    def apply(self, fleet: Fleet, lines: Lines, steps: np.ndarray) -> np.ndarray:
        """`[step, sensor, filter]`, less the normal part of each level.

        Every sum is taken afresh, so a step gets the same bits from a file and from a live buffer.
        """
        out = np.empty((len(steps), len(self.noise), len(self.suffixes)))
        _filter(*lines, steps, (self.noise, self.mean_spans, self.noise_spans), fleet.levels, fleet.slack, out)
        return out


def learn_filters(lines: Lines, steps: np.ndarray) -> Filters:
    steps = steps[lines.history[steps] > 0]
    changes = np.ma.masked_invalid(lines.values[:, steps]) - np.ma.masked_invalid(lines.values[:, steps - 1])
    return Filters(np.ma.filled(abs(changes).mean(axis=1), 0))


# These sums may be vectorised, since the order of their terms then depends on their number alone.
@counting_kernel
def _known_sum(values: np.ndarray) -> tuple[float, int]:
    total, count = 0.0, 0
    for index in range(len(values)):
        is_known = abs(values[index]) < np.inf
        total, count = total + (values[index] if is_known else 0.0), count + is_known
    return total, count


@counting_kernel
def _changes(values: np.ndarray, usual: float) -> float:
    total = 0.0
    for index in range(len(values) - 1):
        change = abs(values[index + 1] - values[index])
        total += change if change < np.inf else usual
    return total


@kernel
def _filter(
    values: Any, _: Any, entries: Any, history: Any, steps: Any, filters: Any, levels: Any, slack: Any, out: Any
) -> None:
    noise, means, noises = filters
    recent, normal = np.empty(len(values)), np.empty(len(values))
    for row, step in enumerate(steps):
        reach = history[step]
        for sensor in range(len(values)):
            line, outputs = values[sensor], out[row, sensor]
            change = line[step] - line[step - 1] if reach else 0.0
            outputs[0], outputs[1] = line[step], change if np.isfinite(change) else 0.0
            for index, span in enumerate(means):
                total, count = _known_sum(line[step + 1 - min(span, reach + 1) : step + 1])
                outputs[2 + index] = recent[sensor] = total / count
            for index, span in enumerate(noises):
                lacking = max(0, span - reach)  # for those steps the usual noise stands in
                total = _changes(line[step + lacking - span : step + 1], noise[sensor])
                outputs[2 + len(means) + index] = (total + lacking * noise[sensor]) / span
        allow(recent, levels[entries[step]], slack[entries[step]], normal)
        for sensor in range(len(values)):
            out[row, sensor, 0] -= normal[sensor]
            for index in range(len(means)):
                out[row, sensor, 2 + index] -= normal[sensor]
