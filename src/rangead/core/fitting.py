"""From a fit state to a calibrated detector."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rangead.core.detector import Detector
from rangead.core.recipes import learn_views
from rangead.core.settings import Settings
from rangead.core.state import FitState
from rangead.core.taps import Layout, Tap
from rangead.core.threshold import rows_to_hold_out
from rangead.core.views import typical

# Relative slack on each border: a value's last bits change with the batch it comes in.
ROUNDING = 1e-5
MAX_VIEW_ROWS = 16_384
LEAST_REACH = 0.01
# A penalty under its unit adds next to nothing to the score.
RANGE_WEIGHT, RANGE_UNIT, VIEW_UNIT = 1.25, 1e-3, 0.3


def new_state(taps: Sequence[Tap], settings: Settings, shard: int | None = None) -> FitState:
    return FitState(Layout(taps, means=settings.method == "auto").size, settings, shard)


def fit_detector(
    state: FitState,
    taps: Sequence[Tap],
    settings: Settings,
    hold_out: bool,
    inputs_vary: bool = False,
    rounding: float = ROUNDING,
) -> Detector:
    """Set the ranges and, with `hold_out`, the threshold from rows that set nothing else."""
    _check_rows(state)
    rows = state.shuffled()
    held = rows_to_hold_out(len(rows), settings) if hold_out else 0
    if inputs_vary and (rows.min(axis=0) == rows.max(axis=0)).all():
        raise ValueError(
            "Every watched neuron is constant although the inputs differ, so all scores would "
            "be equal. Check the model's weights, or choose other layers."
        )
    plain = tuple(tap.plain() for tap in taps)
    quantiles = state.quantiles(settings.tail, held)
    detector = _with_ranges(rows[held:], quantiles, plain, settings, rounding)
    detector = replace(detector, rows=state.seen - held)
    return detector.calibrated(detector.judge(rows[:held]).score, settings) if held else detector


def _check_rows(state: FitState) -> None:
    if not state.seen:
        cause = "every row gave NaN or infinite activations" if state.unusable else "it has no rows"
        raise ValueError(f"Cannot fit on this normal data: {cause}.")
    if state.unusable:
        message = f"Left out {state.unusable:,} normal rows with NaN or infinite activations."
        warnings.warn(message, stacklevel=4)


def _with_ranges(
    rows: np.ndarray,
    quantiles: np.ndarray,
    taps: tuple[Tap, ...],
    settings: Settings,
    rounding: float,
) -> Detector:
    layout = Layout(taps, means=settings.method == "auto")
    borders = _borders(quantiles, layout, settings, rounding)
    if settings.method == "paper":
        return Detector(
            taps, settings, 0, borders, np.ones_like(borders), (), np.empty((0, 2), np.float32)
        )
    views, weights = learn_views(rows[:MAX_VIEW_ROWS], layout, np.random.default_rng(settings.seed))
    fusion = np.array(
        [(RANGE_WEIGHT, RANGE_UNIT), *((weight, VIEW_UNIT) for weight in weights)], np.float32
    )
    return Detector(taps, settings, 0, borders, _scale(rows, borders, layout), views, fusion)


def _borders(
    quantiles: np.ndarray, layout: Layout, settings: Settings, rounding: float
) -> np.ndarray:
    magnitude = np.abs(quantiles).max(axis=0)
    # A neuron near zero is a difference of large terms, and is rounded as they are.
    slack = rounding * (magnitude + _typical(magnitude, layout))
    slack += settings.widening * (quantiles[1] - quantiles[0])
    return np.array([quantiles[0] - slack, quantiles[1] + slack], np.float32)


def _scale(rows: np.ndarray, borders: np.ndarray, layout: Layout) -> np.ndarray:
    """One unit for each side, since an activation often has a short side and a long one."""
    reach = np.abs(borders - rows.mean(axis=0, dtype=np.float64))
    # A neuron that hardly moves must not drown the others.
    reach += LEAST_REACH * _typical(reach.sum(axis=0), layout) + 1e-8
    return np.asarray(1 / reach, np.float32)


def _typical(values: np.ndarray, layout: Layout) -> np.ndarray:
    """For each feature, what is typical of its tap."""
    sizes = np.empty_like(values)
    for span in filter(None, layout.peaks + layout.means):
        sizes[span] = typical(values[span])
    return sizes
