"""Why one input scored as it did."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, PositionReport, TokenReport
from rangead.kernels.rule import distance, inside

TOP_NEURONS = 10


@dataclass(frozen=True)
class Reason:
    """A column that drove the score, with its value and what is usual."""

    column: str
    value: Any
    usual: str

    def __str__(self) -> str:
        shown = f"{self.value:.6g}" if isinstance(self.value, float) else self.value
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


def usual_range(value: float | None, low: float, high: float) -> str:
    """Words for a number's usual range. One inside it is odd only beside the other columns."""
    ends = [f"{end:,.0f}" if 1e4 <= abs(end) < 1e15 else f"{end:.4g}" for end in (low, high)]
    usual = f"usually {' to '.join(dict.fromkeys(ends))}"
    return f"{usual}, but odd beside the other columns" if value is not None and low <= value <= high else usual
