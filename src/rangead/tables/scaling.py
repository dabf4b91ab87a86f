"""From a table's numbers and category codes to a network's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rangead.format.schema import stored
from rangead.kernels.threads import kernel
from rangead.tables.columns import Column

NUMBER, IS_MISSING, EQUALS, UNCHANGED = 0, 1, 2, 3
# Values within this many robust deviations stay linear; past it they grow as a logarithm.
LINEAR_REACH = 3.0
# What a gap becomes, in deviations. A few rare ones then pass, and a row that is all gaps does not.
FILLS = {"never": np.nan, "rare": 2.0, "usual": 0.0}
MAX_INPUTS = 20_000  # far above real tables, and still a fit of minutes


@register_jitable
def squash(xp: Any, value: Any, linear_reach: float) -> Any:
    """Keeps a heavy tail from blinding its column, while further out still scores higher."""
    ratio = xp.maximum(abs(value) / linear_reach, 1.0)
    return value / ratio * (1 + xp.log(ratio))


@stored("scaling")
@dataclass(frozen=True)
class Scaling:
    """Input j is `(f(raw[source[j]]) - mean[j]) * gain[j]`, where f depends on `kind[j]`.

    For a number f is `squash((x - centre) * slope)`, and a missing one becomes `fill`,
    of which NaN is an alarm. EQUALS compares with `centre`.
    """

    source: np.ndarray
    kind: np.ndarray
    terms: np.ndarray  # [centre, slope, mean, gain or fill; input]
    linear_reach: float = LINEAR_REACH

    def __post_init__(self) -> None:
        size = len(self.source)
        if (len(self.kind), self.terms.shape) != (size, (5, size)) or self.source.min() < 0:
            raise ValueError("the column scaling's arrays do not fit together")

    @cached_property
    def reads(self) -> int:
        return int(self.source.max()) + 1

    def apply(self, raw: np.ndarray) -> np.ndarray:
        if raw.shape[1] != self.reads:
            raise ValueError(f"Expected {self.reads} values a row, got {raw.shape[1]}.")
        inputs = np.empty((len(raw), len(self.source)), np.float32)
        _scale(raw, self.source, self.kind, self.terms, float(self.linear_reach), inputs)
        return inputs

    def restore(self, index: int, value: float) -> float:
        """The raw number that input `index` turns into `value`."""
        centre, slope, mean, gain, _ = self.terms[:, index]
        squashed, reach = value / gain + mean, self.linear_reach
        if abs(squashed) > reach and self.kind[index] == NUMBER:
            squashed = np.sign(squashed) * reach * np.exp(abs(squashed) / reach - 1)
        # Digits past the input's own precision would show 0 as 1e-09.
        return round(float(squashed / slope + centre), 4 + math.ceil(math.log10(slope))) + 0.0


def unchanged(size: int) -> Scaling:
    """For a network that was trained on the raw values."""
    return Scaling(np.arange(size), np.full(size, UNCHANGED), np.tile([[0], [1], [0], [1], [np.nan]], size))


def learn_scaling(raw: np.ndarray, columns: Sequence[Column]) -> Scaling:
    inputs: list[tuple[int, int, float, float, float]] = []
    levels = [(count, column.gaps) for column in columns for count in column.levels]
    for source, (count, gaps) in enumerate(levels):
        inputs += [(source, EQUALS, code, 1, 0) for code in range(count)]
        if count < 0:
            inputs.append((source, NUMBER, *_robust(raw[:, source]), FILLS[gaps]))
            inputs += [(source, IS_MISSING, 0, 1, 0)] * (gaps == "usual")
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"These columns make {len(inputs):,} inputs; the limit is {MAX_INPUTS:,}. Ignore some.")
    source_of, kind, centre, slope, fill = np.array(inputs).T
    terms = np.stack([centre, slope, np.zeros_like(fill), np.ones_like(fill), np.full_like(fill, np.nan)])
    scaling = Scaling(source_of.astype(np.int64), kind.astype(np.int64), terms)
    plain = np.ma.masked_invalid(scaling.apply(raw))
    spread = plain.std(axis=0, dtype=np.float64).filled(0)
    terms[2] = plain.mean(axis=0, dtype=np.float64).filled(0)
    terms[3], terms[4] = 1 / np.where(spread > 1e-6, spread, 1), fill
    return scaling


def _robust(column: np.ndarray) -> tuple[float, float]:
    """The median, and 1 / a deviation that a few huge values do not move."""
    values = column[np.isfinite(column)].astype(np.float64)
    if not len(values):
        return 0, 1
    low, centre, high = np.quantile(values, [0.1, 0.5, 0.9])
    # Differences in the last digits come from rounding, not from the data.
    least = 2e-15 * abs(centre) + 1e-300
    offsets = np.abs(values - centre)
    offsets = offsets[offsets > least]
    if high - low > least:
        return centre, 2.56 / (high - low)
    # Mostly one value. If it is the only one, a change of 1% counts as a deviation.
    return centre, 1 / (np.median(offsets) if len(offsets) else 0.01 * abs(centre) or 0.01)


@kernel
def _scale(
    raw: np.ndarray, source: np.ndarray, kind: np.ndarray, terms: np.ndarray, reach: float, inputs: np.ndarray
) -> None:
    for row in range(len(raw)):
        for j in range(len(source)):
            value = np.float64(raw[row, source[j]])
            if kind[j] == EQUALS:
                value = np.float64(value == terms[0, j])
            elif kind[j] == IS_MISSING:
                value = np.float64(value != value)
            elif value != value:
                inputs[row, j] = terms[4, j]
                continue
            else:
                value = (value - terms[0, j]) * terms[1, j]
                if abs(value) > reach and kind[j] == NUMBER:  # most cells need no logarithm
                    value = squash(np, value, reach)
            inputs[row, j] = (value - terms[2, j]) * terms[3, j]
