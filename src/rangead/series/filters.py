"""The temporal network's first layer: causal filters over each sensor's recent readings."""

from dataclasses import dataclass

import numpy as np

from rangead.core.kernels.threads import kernel

MEAN_SPANS = (8, 32, 96)
NOISE_SPANS = (24, 96)
# A sensor whose readings correlate with time more than this is trending.
TREND = 0.97
WANDER_BLOCKS, BLUR, MOST_BLUR = 4, 4, 1.5
WINDOW = max(MEAN_SPANS + NOISE_SPANS) + 1
SUFFIXES = (
    "",
    " (step)",
    *(f" (mean of {span})" for span in MEAN_SPANS),
    *(f" (noise over {span})" for span in NOISE_SPANS),
)


@dataclass(frozen=True)
class Filters:
    noise: np.ndarray  # each sensor's usual change in a step
    trending: np.ndarray  # a sensor that kept rising or falling is read against its recent level

    def apply(self, readings: np.ndarray, history: np.ndarray, first: int) -> np.ndarray:
        """`[step, sensor * filter]` from step `first` on. Step t looks back `history[t]` steps at most.

        Every sum is taken afresh, so a step gets the same bits from a file and from a live buffer.
        """
        out = np.empty((len(readings) - first, len(self.noise), len(SUFFIXES)))
        _filter(
            np.ascontiguousarray(readings.T),
            history,
            self.noise,
            self.trending,
            first,
            MEAN_SPANS,
            NOISE_SPANS,
            out,
        )
        return out.reshape(len(out), len(self.noise) * len(SUFFIXES))

    def names(self, sensors: list[str]) -> list[str]:
        named = (
            name + " less its level" * bool(own)
            for name, own in zip(sensors, self.trending, strict=True)
        )
        return [name + suffix for name in named for suffix in SUFFIXES]


def learn_filters(readings: np.ndarray, steps: np.ndarray) -> Filters:
    """From these steps of the readings alone."""
    steps = steps[steps > 0][:50_000]
    values, before = (
        np.ma.masked_invalid(readings[steps]),
        np.ma.masked_invalid(readings[steps - 1]),
    )
    time = (steps - steps.mean()) / steps.std()
    correlation = ((values - values.mean(axis=0)) * time[:, None]).mean(axis=0) / values.std(axis=0)
    return Filters(abs(values - before).mean(axis=0).filled(0), abs(correlation.filled(0)) > TREND)


def add_wander(
    raw: np.ndarray, steps: np.ndarray, sensors: int, random: np.random.Generator
) -> None:
    """Shift the filters' outputs at random, in place, for these training steps in time order.

    A short history holds few independent windows, so a level that wandered during it will go on
    to values that it never had. Shifts grow with that wander, and fade as the history grows.
    """
    size, spans = len(SUFFIXES), np.array([0, 0, *MEAN_SPANS, *NOISE_SPANS])
    levels, noises = [0, *range(2, 2 + len(MEAN_SPANS))], list(range(-len(NOISE_SPANS), 0))
    doubt = np.sqrt(sensors * size * WINDOW / len(steps))
    # Each slow filter is also blurred on its own, since its few values correlate by chance.
    blur = np.minimum(MOST_BLUR, BLUR * spans * np.sqrt(sensors) / len(steps))
    for start in range(0, sensors * size, size):
        own = np.ma.masked_invalid(raw[steps, start : start + size], copy=False)
        blocks = np.ma.stack([block.mean(axis=0) for block in np.array_split(own, WANDER_BLOCKS)])
        wander, spread = blocks.std(axis=0).filled(0), own.std(axis=0).filled(0) + 1e-30
        shifts = blur * spread * random.standard_normal(own.shape)
        # Noise comes in bursts, which are no wander, so only a very short history gets its full shift.
        for filters, whole, gain in ((levels, 0, doubt), (noises, -1, min(doubt, doubt**2 / 4))):
            slow = wander[filters[0]]
            reach = gain * slow * min(1, slow / spread[whole]) ** 3
            shifts[:, filters] += reach * random.standard_normal((len(steps), 1))
        raw[steps, start : start + size] += shifts


def history_lengths(restarts: np.ndarray) -> np.ndarray:
    """For each step, the steps since the latest restart."""
    steps = np.arange(len(restarts))
    return steps - np.maximum.accumulate(np.where(restarts, steps, 0))


@kernel
def _filter(
    sensors: np.ndarray,
    history: np.ndarray,
    noise: np.ndarray,
    trending: np.ndarray,
    first: int,
    means: tuple[int, ...],
    noises: tuple[int, ...],
    out: np.ndarray,
) -> None:
    for sensor in range(len(sensors)):
        line = sensors[sensor]
        for step in range(first, len(line)):
            own, reach = out[step - first, sensor], history[step]
            change = line[step] - line[step - 1] if reach else 0.0
            own[0], own[1] = line[step], change if np.isfinite(change) else 0.0
            total, count, back = 0.0, 0, 0
            for index, span in enumerate(means):
                while back < min(span, reach + 1):
                    if np.isfinite(line[step - back]):
                        total, count = total + line[step - back], count + 1
                    back += 1
                own[2 + index] = total / count if count else np.nan
            if trending[sensor]:
                level = own[1 + len(means)]
                own[0] -= level
                own[2 : 2 + len(means)] -= level
            total, back = 0.0, 0
            for index, span in enumerate(noises):
                while back < span:  # where history is lacking, the usual noise stands in
                    change = (
                        abs(line[step - back] - line[step - back - 1]) if back < reach else np.nan
                    )
                    total += change if np.isfinite(change) else noise[sensor]
                    back += 1
                own[2 + len(means) + index] = total / span
