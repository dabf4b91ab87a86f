"""Where the alarm starts, and the normal scores that p-values refer to."""

import math
from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored
from rangead.kernels.rule import p_value


@stored("threshold")
@dataclass(frozen=True)
class Threshold:
    reference: np.ndarray  # calibration scores, ascending
    cut: float  # a higher score raises the alarm
    tie: float = 0.0  # each reference was raised by this share, so that scores that close tie
    # Where guards of further turns gave some of the references: the scores of this guard alone.
    direct: np.ndarray | None = None
    # Each calibration input's penalties and length, from which a fusion can be learnt again with more inputs.
    held: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not len(self.reference) or not math.isfinite(self.cut):
            raise ValueError("a threshold needs calibration scores and a finite cut")

    @property
    def false_alarm_rate(self) -> float:
        return (1 + int((self.reference > self.cut).sum())) / (1 + len(self.reference))

    @property
    def untied(self) -> np.ndarray:
        """This very guard's calibration scores, as they were."""
        if self.direct is not None:
            return self.direct.astype(np.float64)
        sizes = np.abs(self.reference.astype(np.float64)) / (1 + self.tie)
        return self.reference - self.tie * np.maximum(1, sizes)

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        below = np.searchsorted(self.reference, scores)
        return np.asarray(p_value(len(self.reference), below), np.float32)
