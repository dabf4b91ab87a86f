"""Why one input scored as it did."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, PositionReport, TokenReport
from rangead.kernels.rule import distance, inside

TOP_NEURONS = 10
ROUNDED_SHARE = 0.05  # of a range's width, by which rounding may move its ends
_SWAPPED_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Reason:
    """A column that drove the score, with its value and what is usual."""

    column: str
    value: Any
    usual: str

    def __str__(self) -> str:
        shown = self.value
        if isinstance(shown, float):
            shown = f"{shown:.6g}" if abs(shown) < 1e3 else f"{shown:.10g}"
        return f"{self.column} {'is missing' if self.value is None else f'= {shown}'} ({self.usual})"


@dataclass(frozen=True)
class Neuron:
    """A neuron outside its range."""

    layer: str
    index: int
    value: float
    low: float
    high: float


@dataclass
class Explanation:
    """Attributes:
    layers: Each layer's share of neurons outside their range, the highest first.
    neurons: The neurons furthest outside.
    columns: For a row of a table, the columns that drove the score, the strongest first.
    heatmap: For an image, a volume or a signal, a weight for each position of the input. With
        `localize=True` it is the `position_score`.
    marked: With `localize=True`, the `position_is_anomaly`.
    tokens: For a sequence, a weight for each token; padding has 0.
    """

    score: float
    p_value: float
    is_anomaly: bool
    layers: dict[str, float]
    neurons: list[Neuron]
    columns: list[Reason] = field(default_factory=list)
    heatmap: np.ndarray | None = None
    tokens: np.ndarray | None = None
    marked: np.ndarray | None = None

    @property
    def outside(self) -> str:
        """The layers with the most neurons outside, in words."""
        layers = [f"{name} {share:.0%}" for name, share in self.layers.items() if share][:3]
        return f"neurons outside: {', '.join(layers) or 'none'}"

    def __str__(self) -> str:
        verdict = "anomalous" if self.is_anomaly else "normal"
        head = f"{verdict}: score {self.score:.4g}, p-value {self.p_value:.3g}"
        return "\n  ".join([head, *map(str, self.columns), self.outside])


def explain_features(detector: Detector, features: Features, threads: Callable[[], int]) -> list[Explanation]:
    """Each input's verdict and layers, and the neurons of its highest row."""
    report, names = detector.judge(features, threads), [tap.name for tap in detector.taps]
    fields = (report.score, report.p_value, report.is_anomaly, report.layer_fraction)
    explanations = [
        Explanation(
            score, chance, flagged, dict(sorted(zip(names, shares, strict=True), key=lambda pair: -pair[1])), []
        )
        for score, chance, flagged, shares in zip(*(part.tolist() for part in fields), strict=True)
    ]
    furthest = _neuron_finder(detector)
    for index, rows in enumerate(features.by_input(features.values)):
        highest = 0
        if isinstance(report, PositionReport) and features.patches:
            whole = (index, *map(slice, features.patches[index].size))
            explanations[index].heatmap, explanations[index].marked = (
                report.position_score[whole],
                report.position_is_anomaly[whole],
            )
        if isinstance(report, TokenReport):
            scores = report.token_score[index]
            real = scores[~np.isnan(scores)]
            explanations[index].tokens = np.nan_to_num(scores - real.min(initial=np.inf))
            highest = real.argmax() if len(real) else 0
        explanations[index].neurons = furthest(rows[highest]) if len(rows) else []
    return explanations


def _neuron_finder(detector: Detector) -> Callable[[np.ndarray], list[Neuron]]:
    low, high = detector.borders[:, : detector.layout.neurons]
    unit = 1 / (high - low + 0.01 * np.median(high - low) + 1e-12)
    taps, starts = detector.taps, [span.start for span in detector.layout.peaks]
    owner = np.repeat(np.arange(len(taps)), [tap.width for tap in taps])

    def furthest(row: np.ndarray) -> list[Neuron]:
        outside = np.flatnonzero(~inside(row[: len(low)], low, high))
        with np.errstate(all="ignore"):
            beyond = distance(np, *(part[outside] for part in (row, low, high, unit, unit)))
        top = outside[np.argsort(np.where(np.isnan(beyond), -np.inf, -beyond))[:TOP_NEURONS]]
        found = zip(top.tolist(), *(part[top].tolist() for part in (owner, row, low, high)), strict=True)
        return [Neuron(taps[tap].name, i - starts[tap], *numbers) for i, tap, *numbers in found]

    return furthest


def usual_range(value: float, low: float, high: float, cell: Any = None) -> str:
    """Words for a number's usual range. One inside it is odd only beside the other columns."""
    usual = f"usually {range_text(value, low, high, cell)}"
    return f"{usual}, but odd beside the other columns" if low <= value <= high else usual


def range_text(value: float, low: float, high: float, cell: Any = None) -> str:
    """In the notation of the value's `cell`, and with so many digits that the value stays on its side of each end."""
    written = cell if isinstance(cell, str) else ""
    unit, factor = ("%", 100) if "%" in written else ("", 1)
    for digits in range(4, 16):
        first, last = float(f"{low:.{digits}g}"), float(f"{high:.{digits}g}")
        is_fine = abs(first - low) + abs(last - high) <= ROUNDED_SHARE * (high - low) or low == high
        if is_fine and (first <= value <= last) == (low <= value <= high):
            break
    # The mark is a comma if the cell's digits give the value when its points are left out.
    as_comma = re.sub(r"[^\d,]", "", written).replace(",", ".")
    has_comma = bool(re.search(r"\d[.,]\d", written) and re.fullmatch(r"\d*\.?\d+", as_comma))
    has_comma = (
        has_comma and math.isclose(float(as_comma), abs(value) * factor) and "." not in written.partition(",")[2]
    )
    least_grouped = 1e3 if re.search(r"\d\.\d{3}" if has_comma else r"\d,\d{3}", written) else 1e4

    def text(end: float) -> str:
        shown = f"{end:,.15g}" if least_grouped <= abs(end) < 1e15 else f"{end:.{max(digits, 6)}g}"
        return (shown.translate(_SWAPPED_MARKS) if has_comma else shown) + unit

    return " to ".join(dict.fromkeys(text(end * factor + 0.0) for end in (first, last)))
