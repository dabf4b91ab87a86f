"""Putting into words why a sensor was blamed, in its own units."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rangead.explanations import Reason, range_text
from rangead.series.patterns import SHAPE, Kind
from rangead.tables.columns import Column

# For the bands of the patterns, and then for that of all normal readings.
BANDS = (
    "expected {} after its recent readings",
    "expected {} beside the other sensors",
    "usually {} at this time",
    "usually {}",
)
SUDDEN = 2  # times the forecast's normal misfit
STUCK = "stuck: it has never stood still for so long"
ALONE = dict(
    shape="its last {} readings have an unusual shape",
    level="its level over the last {} readings is unusual",
    calendar="its last {} readings are unusual for this time",
)


def excess(readings: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """How far the readings lie outside `[low or high, band, ...]` bands, in their widths; -inf if there is none."""
    low, high = bands
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            np.maximum(low - readings, readings - high) / (high - low), nan=-np.inf, posinf=np.inf, neginf=-np.inf
        )


def clearest(outside: np.ndarray) -> int:
    """The band that is left furthest. An odd reading pulls its shape along, so that band is the last choice."""
    is_shape = np.arange(len(outside)) == SHAPE
    return int(np.where(is_shape & (outside[~is_shape].max() > 0), -np.inf, outside).argmax())


def reason(
    sensor: Column, reading: float, cell: Any, bands: np.ndarray, kinds: Sequence[Kind], misfits: np.ndarray
) -> Reason:
    """For one reading. Where no band leaves it out, its past is to blame."""
    if np.isnan(reading):
        usual = "rarely missing at steps like this" if sensor.gaps != "never" else "never missing in the normal rows"
        return Reason(sensor.name, None, usual)
    if np.isinf(reading):
        return Reason(sensor.name, cell, "not a finite number")
    if len(kinds) and misfits[-1]:
        return Reason(sensor.name, cell, STUCK)
    if (outside := excess(np.array(reading), bands)).max() > 0:
        band = clearest(outside)
        return Reason(sensor.name, cell, BANDS[band].format(range_text(reading, bands[0, band], bands[1, band], cell)))
    windows = [(misfit, kind) for misfit, kind in zip(misfits, kinds, strict=True) if kind.span > 1 and misfit > 1]
    if len(kinds) and misfits[0] > SUDDEN:
        return Reason(sensor.name, cell, "a sudden change from its recent readings")
    if not windows:
        return Reason(sensor.name, cell, "its recent readings are unusual")
    return Reason(sensor.name, cell, ALONE[max(windows)[1].role].format(max(windows)[1].span))
