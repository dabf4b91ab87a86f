"""Why one input scored as it did."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rangead.core.blame import Columns
from rangead.core.detector import Detector
from rangead.core.rule import distance, inside

TOP_NEURONS = 10


@dataclass(frozen=True)
class Reason:
    """A column that drove the score, with its value and what is usual."""

    column: str
    value: Any
    usual: str

    def __str__(self) -> str:
        shown = f"{self.value:.6g}" if isinstance(self.value, float) else self.value
        return (
            f"{self.column} {'is missing' if self.value is None else f'= {shown}'} ({self.usual})"
        )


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
    heatmap: For an image, a volume or a signal, a weight for each position of the input.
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

    @property
    def outside(self) -> str:
        """The layers with the most neurons outside, in words."""
        layers = [f"{name} {share:.0%}" for name, share in self.layers.items() if share][:3]
        return f"neurons outside: {', '.join(layers) or 'none'}"

    def __str__(self) -> str:
        verdict = "anomalous" if self.is_anomaly else "normal"
        head = f"{verdict}: score {self.score:.4g}, p-value {self.p_value:.3g}"
        return "\n  ".join([head, *map(str, self.columns), self.outside])


def explain_features(detector: Detector, features: np.ndarray) -> list[Explanation]:
    """The layers and neurons behind each row of features."""
    report, layout = detector.judge(features), detector.layout
    low, high = detector.borders[:, : layout.neurons]
    names = [tap.name for tap in detector.taps]
    owner = np.repeat(np.arange(len(names)), [tap.width for tap in detector.taps])
    unit = 1 / (high - low + 0.01 * np.median(high - low) + 1e-12)
    starts = [span.start for span in layout.peaks]
    verdicts = zip(
        report.score.tolist(), report.p_value.tolist(), report.is_anomaly.tolist(), strict=True
    )
    explanations = []
    for values, shares, verdict in zip(
        features, report.layer_fraction.tolist(), verdicts, strict=True
    ):
        outside = np.flatnonzero(~inside(values[: layout.neurons], low, high))
        found = [own[outside] for own in (values, low, high)]
        with np.errstate(all="ignore"):
            beyond = distance(np, found[0], found[1], found[2], unit[outside], unit[outside])
        furthest = np.argsort(np.where(np.isnan(beyond), -np.inf, -beyond))[:TOP_NEURONS]
        neurons = [
            Neuron(names[owner[i]], i - starts[owner[i]], *numbers)
            for i, *numbers in zip(
                *(own[furthest].tolist() for own in (outside, *found)), strict=True
            )
        ]
        layers = dict(sorted(zip(names, shares, strict=True), key=lambda pair: -pair[1]))
        explanations.append(Explanation(*verdict, layers, neurons))
    return explanations


def usual_range(value: float | None, low: float, high: float) -> str:
    """Words for a number's usual range. One inside it is odd only beside the other columns."""
    ends = [f"{end:,.0f}" if 1e4 <= abs(end) < 1e15 else f"{end:.4g}" for end in (low, high)]
    usual = f"usually {' to '.join(dict.fromkeys(ends))}"
    return (
        f"{usual}, but odd beside the other columns"
        if value is not None and low <= value <= high
        else usual
    )


def numbered_reasons(row: np.ndarray, blamed: np.ndarray, columns: Columns) -> list[Reason]:
    """Reasons for a model whose input columns have no names."""
    return [
        Reason(
            f"x{i}", float(row[i]), usual_range(row[i], columns.values[0, i], columns.values[-1, i])
        )
        for i in blamed[blamed >= 0]
    ]
