"""The detector as an array expression, for torch tensors, NumPy arrays and ONNX symbols.

`xp` is the array namespace. Nothing here branches on data, so it runs on a GPU with no host
synchronisation, and traces into one graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rangead.detector.detector import Detector
from rangead.detector.features import Patches
from rangead.detector.fusion import Fusion
from rangead.detector.grids import Grids
from rangead.detector.report import PositionReport, Report
from rangead.detector.views import View
from rangead.kernels.rule import distance, excess, inside, level, p_value, ramp, root


class ViewExpression:
    def __init__(self, view: View, convert: Callable[[np.ndarray], Any]) -> None:
        self.mapped, self.floor, self.runs = view.mapped, view.length_floor, view.runs.tolist()
        self.squared, self.grouped = view.squared, len(view.bias) > 1
        self.columns = convert(view.runs[:, 0].copy()) if len(view.runs) == len(view.centre) else None
        self.ramps = [convert(terms) for terms in view.ramps if len(terms)]
        self.centre = convert(view.centre) if view.centre.any() else None
        self.origin = convert(view.origin) if len(view.origin) else None
        self.matrix, self.bias = convert(view.matrix), convert(view.bias)
        self.low, self.high = convert(view.low), convert(view.high)
        # All lengths in two small products, which is fewer calls than one for each run.
        if self.floor:
            membership = np.repeat(np.eye(len(view.runs), dtype=np.float32), np.diff(view.runs)[:, 0], axis=0)
            self.to_runs, self.from_runs = convert(membership), convert(membership.T.copy())

    def penalty(self, xp: Any, features: Any) -> Any:
        if self.columns is None:
            values = xp.concatenate([features[:, start:stop] for start, stop in self.runs], axis=1)
        else:
            values = features[:, self.columns]
        if self.origin is not None:
            values = values - self.origin
        if self.floor:
            values = values / (xp.sqrt((values * values) @ self.to_runs + self.floor) @ self.from_runs)
        if self.ramps:
            values = xp.sum(ramp(xp, values[:, None], *self.ramps), axis=1)
        if self.centre is not None:
            values = values - self.centre
        low, high = self.low, self.high
        if self.mapped or self.grouped:
            leads = values @ self.matrix
            values, leads = (leads[:, : self.mapped], leads[:, self.mapped :]) if self.mapped else (values, leads)
        if self.grouped:
            group = xp.argmax(leads + self.bias, axis=1)
            low, high = low[group], high[group]
        beyond = excess(xp, values, low, high)
        return xp.mean(beyond * beyond if self.squared else abs(beyond), axis=1)


class FusionExpression:
    def __init__(self, fusion: Fusion, convert: Callable[[np.ndarray], Any]) -> None:
        self.weights, self.units, self.power = convert(fusion.weights), convert(fusion.units), float(fusion.power)
        self.ramps = [convert(terms) for terms in fusion.ramps]
        tables = (np.append(fusion.edges, np.float32(np.inf)), fusion.gains, fusion.offsets, fusion.factors)
        self.by_length = [convert(table) for table in tables if len(fusion.edges)]

    def score(self, xp: Any, penalties: Any, lengths: Any) -> Any:
        levels = level(xp, penalties, self.units)
        if self.by_length:
            edges, gains, offsets, factors = self.by_length
            at = xp.asarray(xp.searchsorted(edges, lengths), dtype=xp.int64)
            levels = levels * gains[at] + offsets[at]
        evidence = xp.sum(ramp(xp, levels[:, None], *self.ramps), axis=1)
        score = root(xp.sum(evidence * self.weights, axis=1), self.power)
        return score * factors[at] if self.by_length else score


class Expression:
    """A detector whose arrays `convert` has turned into those of one backend."""

    def __init__(self, detector: Detector, convert: Callable[[np.ndarray], Any]) -> None:
        layout = detector.layout
        self.neurons = layout.neurons
        self.edges = [(span.start, span.stop) for span in layout.peaks]
        self.widths = convert(np.array([tap.width for tap in detector.taps], np.float32))
        self.low, self.high = convert(detector.borders[0]), convert(detector.borders[1])
        self.down, self.up = convert(detector.scale[0]), convert(detector.scale[1])
        self.views = [ViewExpression(view, convert) for view in detector.views]
        self.fusion = detector.fusion and FusionExpression(detector.fusion, convert)
        self.reference = convert(detector.threshold.reference)
        self.references = len(detector.threshold.reference)
        self.cut, self.ceiling = detector.threshold.cut, float(detector.ceiling)
        self.localizer = detector.localizer
        self.of_patches = detector.localizer and Expression(detector.localizer.detector, convert)

    def penalties(self, xp: Any, features: Any, *last: Any) -> Any:
        ranges = xp.mean(distance(xp, features, self.low, self.high, self.down, self.up), axis=1)
        return xp.stack([ranges, *(view.penalty(xp, features) for view in self.views), *last], axis=1)

    def localized(self, grids: Grids, features: Any, lengths: Any, patches: Patches) -> PositionReport[Any]:
        assert self.localizer and self.of_patches
        xp, inner = grids.xp, self.of_patches
        scores = inner.report(xp, xp.reshape(patches.values, [-1, inner.neurons])).score
        maps, penalty = self.localizer.conclude(grids, patches, scores)
        pooled = self.report(xp, features, lengths, penalty)
        verdict = pooled.score, pooled.p_value, pooled.is_anomaly
        return PositionReport(*verdict, pooled.count, pooled.fraction, pooled.layer_fraction, maps, maps > inner.cut)

    def report(self, xp: Any, features: Any, lengths: Any = None, *last: Any) -> Report[Any]:
        outside = xp.asarray(~inside(features, self.low, self.high), dtype=xp.float32)
        by_layer = xp.stack([xp.sum(outside[:, a:b], axis=1) for a, b in self.edges], axis=1)
        count = xp.sum(by_layer, axis=1)
        sound = abs(xp.sum(features, axis=1)) < float("inf")
        score = count
        if self.fusion:
            score = self.fusion.score(xp, self.penalties(xp, features, *last), lengths)
            sound = sound & (score < self.ceiling)
        score = xp.where(sound, score, self.ceiling)
        below = xp.asarray(xp.searchsorted(self.reference, score), dtype=xp.float32)
        chance = p_value(self.references, xp.where(sound, below, float(self.references)))
        flagged = (score > self.cut) | ~sound
        whole = xp.asarray(count, dtype=xp.int64)
        return Report(score, chance, flagged, whole, count / self.neurons, by_layer / self.widths)
