"""The detector as an array expression, for torch tensors, NumPy arrays and ONNX symbols.

`xp` is the array namespace. Nothing here branches on data, so it runs on a GPU with no host
synchronisation, and traces into one graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rangead.detector.detector import Detector
from rangead.detector.report import Report
from rangead.detector.views import View
from rangead.kernels.rule import distance, evidence, excess, inside, p_value


class ViewExpression:
    def __init__(self, view: View, convert: Callable[[np.ndarray], Any]) -> None:
        self.size, self.floor, self.runs = len(view.centre), view.length_floor, view.runs.tolist()
        self.centre = convert(view.centre)
        self.matrix, self.bias = convert(view.matrix), convert(view.bias)
        self.low, self.high = convert(view.low), convert(view.high)
        # All lengths in two small products, which is fewer calls than one for each run.
        if self.floor:
            membership = np.repeat(np.eye(len(view.runs), dtype=np.float32), np.diff(view.runs)[:, 0], axis=0)
            self.to_runs, self.from_runs = convert(membership), convert(membership.T.copy())

    def penalty(self, xp: Any, features: Any) -> Any:
        values = xp.concatenate([features[:, start:stop] for start, stop in self.runs], axis=1)
        if self.floor:
            values = values / (xp.sqrt((values * values) @ self.to_runs + self.floor) @ self.from_runs)
        mapped = (values - self.centre) @ self.matrix
        group = xp.argmax(mapped[:, self.size :] + self.bias, axis=1)
        beyond = excess(xp, mapped[:, : self.size], self.low[group], self.high[group])
        return xp.mean(beyond * beyond, axis=1)


class Expression:
    """A detector whose arrays `convert` has turned into those of one backend."""

    def __init__(self, detector: Detector, convert: Callable[[np.ndarray], Any]) -> None:
        layout = detector.layout
        self.fused, self.neurons = detector.fused, layout.neurons
        self.edges = [(span.start, span.stop) for span in layout.peaks]
        self.widths = convert(np.array([tap.width for tap in detector.taps], np.float32))
        self.low, self.high = convert(detector.borders[0]), convert(detector.borders[1])
        self.down, self.up = convert(detector.scale[0]), convert(detector.scale[1])
        self.views = [ViewExpression(view, convert) for view in detector.views]
        self.fusion = detector.fusion.tolist()
        self.reference = convert(detector.threshold.reference)
        self.references = len(detector.threshold.reference)
        self.cut, self.ceiling = detector.threshold.cut, float(detector.ceiling)
        self.by_length = None
        if lengths := detector.lengths:
            tables = (np.append(lengths.edges, np.inf), lengths.offset, lengths.spread)
            self.by_length = [convert(table.astype(np.float32)) for table in tables]

    def evidence(self, xp: Any, features: Any) -> list[Any]:
        """The part of the score that the raw ranges give, then that of each view."""
        penalties = [xp.mean(distance(xp, features, self.low, self.high, self.down, self.up), axis=1)]
        penalties += [view.penalty(xp, features) for view in self.views]
        pairs = zip(penalties, self.fusion, strict=True)
        return [evidence(xp, penalty, *terms) for penalty, terms in pairs]

    def report(self, xp: Any, features: Any, lengths: Any = None) -> Report[Any]:
        outside = xp.asarray(~inside(features, self.low, self.high), dtype=xp.float32)
        by_layer = xp.stack([xp.sum(outside[:, a:b], axis=1) for a, b in self.edges], axis=1)
        count = xp.sum(by_layer, axis=1)
        sound = abs(xp.sum(features, axis=1)) < float("inf")
        score = count
        if self.fused:
            first, *others = self.evidence(xp, features)
            score = sum(others, first)
            sound = sound & (score < self.ceiling)
        if self.by_length:
            edges, offset, spread = self.by_length
            at = xp.asarray(xp.searchsorted(edges, lengths), dtype=xp.int64)
            score = (score - offset[at]) / spread[at]
        score = xp.where(sound, score, self.ceiling)
        below = xp.asarray(xp.searchsorted(self.reference, score), dtype=xp.float32)
        chance = p_value(self.references, xp.where(sound, below, float(self.references)))
        flagged = (score > self.cut) | ~sound
        whole = xp.asarray(count, dtype=xp.int64)
        return Report(score, chance, flagged, whole, count / self.neurons, by_layer / self.widths)
