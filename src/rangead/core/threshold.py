"""From the scores of held-out normal rows to an alarm threshold."""

import math
from dataclasses import dataclass

import numpy as np

from rangead.core.rule import p_value
from rangead.core.settings import Settings

DEFAULT_RATE = 0.01
HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 2000
# Fused scores this close are a tie: a row's score moves a little with its batch and runtime.
TIE = 1e-4


@dataclass(frozen=True)
class Threshold:
    reference: np.ndarray  # calibration scores, ascending
    cut: float  # a higher score raises the alarm

    def __post_init__(self) -> None:
        if self.reference.ndim != 1 or not len(self.reference) or not math.isfinite(self.cut):
            raise ValueError("a threshold needs calibration scores and a finite cut")

    @property
    def false_alarm_rate(self) -> float:
        return (1 + int((self.reference > self.cut).sum())) / (1 + len(self.reference))

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        below = np.searchsorted(self.reference, scores)
        return np.asarray(p_value(len(self.reference), below), np.float32)


def rows_needed(settings: Settings) -> int:
    """The fewest calibration rows that support the rate asked for."""
    rate = settings.false_alarm_rate or DEFAULT_RATE
    if settings.confidence is not None:
        return math.ceil(math.log1p(-settings.confidence) / math.log1p(-rate))
    return math.ceil(1 / rate - 1e-9) - 1 if settings.false_alarm_rate else 1


def rows_to_hold_out(rows: int, settings: Settings) -> int:
    """How many of `rows` normal rows to keep for the threshold; never more than half."""
    needed = rows_needed(settings)
    if 2 * needed > rows:
        raise ValueError(
            f"{_asked(settings)} needs {needed:,} held-out rows, so at least {2 * needed:,} "
            f"normal rows (or {needed:,} passed as calibration); got {rows:,}."
        )
    held = min(int(rows * HELD_OUT_SHARE), MAX_HELD_OUT)
    # Rows past the last whole multiple of 1/rate would only lower the rate under the one asked.
    rate = settings.false_alarm_rate or DEFAULT_RATE
    alarms = math.floor(rate * (held + 1) + 1e-9)
    return max(math.ceil(alarms / rate - 1e-9) - 1 if alarms else held, needed)


def choose_threshold(scores: np.ndarray, settings: Settings, neurons: int) -> Threshold:
    """The threshold that `settings` asks for, from scores of rows that set nothing else."""
    rows, needed = len(scores), rows_needed(settings)
    if rows < needed:
        raise ValueError(f"{_asked(settings)} needs {needed:,} calibration rows; got {rows:,}.")
    reference = np.sort(scores).astype(np.float32)
    if settings.contamination is not None:
        cut = cut_for_share(reference, settings.contamination)
    if settings.method == "auto":
        reference += TIE * np.maximum(1, np.abs(reference))
    if settings.neuron_fraction is not None:
        cut = math.floor(settings.neuron_fraction * neurons + 1e-9)
    elif settings.contamination is None:
        cut = float(reference[-_alarm_rank(rows, settings)])
    return Threshold(reference, cut)


def untied(reference: np.ndarray) -> np.ndarray:
    """The fused calibration scores as they were, before the allowance for ties."""
    return reference - TIE * np.maximum(1, reference.astype(np.float64) / (1 + TIE))


def cut_for_share(scores: np.ndarray, share: float) -> float:
    """The paper's default threshold: the highest `share` of these scores lies above it."""
    return float(np.float32(np.quantile(scores, 1 - share)))


def _alarm_rank(rows: int, settings: Settings) -> int:
    """k, for an alarm above the k-th highest calibration score."""
    rate = settings.false_alarm_rate or DEFAULT_RATE
    if settings.confidence is None:
        return min(rows, max(1, math.floor(rate * (rows + 1) + 1e-9)))
    from scipy.stats import binom

    return int((binom.cdf(np.arange(rows), rows, rate) <= 1 - settings.confidence + 1e-12).sum())


def _asked(settings: Settings) -> str:
    if settings.false_alarm_rate is None and settings.confidence is None:
        return "A threshold"
    confidence = f" at confidence {settings.confidence:g}" if settings.confidence else ""
    return f"A false-alarm rate of {settings.false_alarm_rate or DEFAULT_RATE:g}{confidence}"
