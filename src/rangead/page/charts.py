"""Charts as coordinates in a fixed SVG box. The template does the drawing and the escaping."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

WIDTH, HEIGHT = 460, 200
BINS = 50


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    width: int = WIDTH
    height: int = HEIGHT
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    # x, y, width, height, class
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)  # points, class
    band: str = ""  # the points of an area behind the lines


class _Axis:
    def __init__(self, low: float, high: float, length: int, upward: bool = False) -> None:
        self.low, self.span = float(low), float(high - low) or 1.0
        self.length, self.upward = length, upward

    def __call__(self, value: np.ndarray | float) -> np.ndarray:
        share = np.clip((np.asarray(value, float) - self.low) / self.span, 0, 1)
        return np.round(self.length * (1 - share if self.upward else share), 1)

    def ticks(self, label: Callable[[float], str] = "{:g}".format, count: int = 5) -> list[tuple[float, str]]:
        unit = 10 ** np.floor(np.log10(self.span / count))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit * count >= self.span * 0.999)
        multiples = np.arange(np.ceil(self.low / step), (self.low + self.span) / step + 1e-6)
        return [(float(self(tick)), label(tick + 0.0)) for tick in multiples * step]


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a},{b}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def histogram(scores: np.ndarray, reference: np.ndarray, cut: float, ceiling: float) -> Chart:
    """The scores as bars and the calibration scores as an outline, with a bin edge at the threshold."""
    both = np.concatenate([scores, reference])
    low, high = min(both.min(), cut), max(both[both < ceiling].max(initial=cut), cut)
    step = max((high - low) / BINS, 1 if (both % 1 == 0).all() else 1e-6)
    edges = cut + step * np.arange(np.floor((low - cut) / step - 1e-9), np.ceil((high - cut) / step) + 2)

    def heights(values: np.ndarray) -> np.ndarray:
        bins = np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)
        # A square root keeps a thin tail of anomalies visible beside the bulk.
        return np.sqrt(np.bincount(bins, minlength=len(edges) - 1) / max(len(values), 1))

    bars, outline = heights(scores), heights(reference)
    x, y = _Axis(edges[0], edges[-1], WIDTH), _Axis(0, max(bars.max(), outline.max()), HEIGHT, True)
    chart = Chart(
        "Scores against the threshold",
        "score",
        "share of inputs",
        x_ticks=x.ticks(),
        y_ticks=y.ticks(lambda v: f"{v * v:.2%}".replace(".00", "")),
    )
    for left, right, top in zip(edges, edges[1:], y(bars), strict=False):
        kind = "odd" if left >= cut else "usual"
        chart.boxes.append((float(x(left)), top, float(x(right) - x(left)), HEIGHT - top, kind))
    chart.lines = [
        (_points(x(edges.repeat(2)[1:-1]), y(outline.repeat(2))), "reference"),
        (f"{x(cut)},0 {x(cut)},{HEIGHT}", "cut"),
    ]
    return chart


def curves(labels: np.ndarray, scores: np.ndarray) -> list[Chart]:
    """The ROC and precision-recall curves."""
    from sklearn import metrics

    false_positives, found, _ = metrics.roc_curve(labels, scores)
    precision, recall, _ = metrics.precision_recall_curve(labels, scores)
    area, average = (metrics.roc_auc_score(labels, scores), metrics.average_precision_score(labels, scores))
    second = f"Precision and recall: average precision {average:.3f}"
    return [
        _curve(f"ROC: area {area:.3f}", "false-positive rate", "recall", false_positives, found),
        _curve(second, "recall", "precision", recall, precision),
    ]


def _curve(title: str, x_label: str, y_label: str, xs: np.ndarray, ys: np.ndarray) -> Chart:
    x, y = _Axis(0, 1, WIDTH), _Axis(0, 1, HEIGHT, True)
    across, up = x(xs), y(ys)
    moved = (np.diff(across // 1, prepend=-1) != 0) | (np.diff(up // 1, prepend=-1) != 0)
    lines = [(_points(across[moved], up[moved]), "curve")]
    return Chart(title, x_label, y_label, x_ticks=x.ticks(), y_ticks=y.ticks(), lines=lines)


def timeline(
    title: str,
    moments: np.ndarray,
    values: np.ndarray,
    flagged: np.ndarray,
    label: Callable[[float], str],
    band: np.ndarray | None = None,
) -> Chart:
    """Each pixel's lowest and highest value, so that no spike is lost, over its flagged spans.

    With a `[low or high, step]` band of expected values, it is a close view that fits a card.
    """
    width, height = 2 * WIDTH + 90 if band is None else WIDTH, HEIGHT // 2
    x, order = _Axis(moments.min(), moments.max(), width), np.argsort(moments, kind="stable")
    pixels, lines = x(moments[order]).astype(int), np.vstack([values, *([] if band is None else band)])[:, order]
    shown = lines[np.isfinite(lines)] if np.isfinite(lines).any() else np.zeros(1)
    y = _Axis(shown.min(), shown.max(), height, True)
    places = np.linspace(moments.min(), moments.max(), 9 if band is None else 5)[1::2]
    ticks = [(float(x(moment)), label(moment)) for moment in moments[order][moments[order].searchsorted(places)]]
    chart = Chart(title, "", "", width, height, ticks, y.ticks(count=3))
    marked = np.bincount(pixels[flagged[order]], minlength=width + 1) > 0
    marked = marked[pixels[np.searchsorted(pixels, np.arange(width + 1), "right") - 1]]  # pixels between steps
    spans = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    chart.boxes = [(start, 0, max(stop - start, 2), height, "span") for start, stop in spans.tolist()]

    def ends(line: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns, starts = np.unique(pixels[finite := np.isfinite(line)], return_index=True)
        return columns, y(np.minimum.reduceat(line[finite], starts)), y(np.maximum.reduceat(line[finite], starts))

    columns, low, high = ends(lines[0])
    chart.lines = [(_points(columns.repeat(2), np.column_stack([low, high]).ravel()), "signal")]
    if band is not None:
        (forth, low, _), (back, _, high) = ends(lines[1]), ends(lines[2])
        chart.band = _points(np.append(forth, back[::-1]), np.append(low, high[::-1]))
    return chart
