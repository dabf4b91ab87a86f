"""One pass over normal data, for every Source, on one machine or on many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rangead.detector import Detector
from rangead.explanations import Usual, learn_usual
from rangead.fitting.building import build
from rangead.fitting.calibration import calibrated
from rangead.fitting.held import Held, measure
from rangead.fitting.settings import Settings
from rangead.fitting.shard import Shard
from rangead.source import Source
from rangead.support import cluster


@dataclass(frozen=True)
class Fitted:
    """All that a guard consists of."""

    source: Source[Any]
    detector: Detector
    settings: Settings
    usual: Usual | None  # for each column, where inputs are rows of numbers

    def __post_init__(self) -> None:
        edges = self.source.column_edges
        explainable = edges is None or (self.usual and np.array_equal(edges, self.usual.edges))
        localizer = self.detector.localizer
        taps = [tuple(tap.plain() for tap in part) for part in (self.source.taps, self.source.patch_taps)]
        if taps != [self.detector.taps, localizer.detector.taps if localizer else ()] or not explainable:
            raise ValueError("The guard's layers and its ranges do not belong together.")


def fit_source(
    source: Source[Any],
    data: Any,
    settings: Settings,
    calibration: Any = None,
    known: np.ndarray | None = None,
    *,
    aside: np.ndarray | None = None,
    turns: Iterable[Held] = (),
    inputs_vary: bool = False,
    shards: int | None = None,
) -> Fitted:
    """Set the ranges from `data`, and the threshold from `calibration` or else a part of `data`.

    `known` are the `known_rows` of any anomalies.
    A source that itself learnt from the data has made the split already. It passes its held-out
    inputs as `calibration`, their numbers in `data` as `aside`, and what its further `turns` found.
    """
    known = np.empty((0, 0), np.float32) if known is None else known

    def observe(shard: Any, first: int) -> Shard:
        seen = Shard(source, settings, holds_out=calibration is None)
        with source.as_fitted(shard is not data):
            for batch, numbers in numbered(source.parts(shard, "Fitting"), first):
                if aside is not None and not (used := ~np.isin(numbers, aside)).all():
                    batch, numbers = batch[used], numbers[used]
                seen.add(source, batch, numbers)
        return seen

    def merge(seen: Shard, other: Shard) -> Shard:
        with source.as_fitted(True):
            return seen.merge(source, other)

    seen = cluster.gather(data, observe, merge, shards, source.gpus)
    rest = seen.finish(source)
    detector = build(source, seen.states, known, settings, inputs_vary)
    if calibration is not None:
        rest = map(source.features, source.parts(calibration, "Calibrating"))
    held = Held.join([measure(detector, source, rest)], [*turns, *seen.turns(source, known)])
    if seen.waiting and not source.has_positions:
        # Inputs that cannot be checked never waited, but new ones like them will be false alarms.
        held.outright += round(len(held.rows) * seen.unusable / seen.waiting.seen)
    detector = calibrated(detector, source, held, settings, fuses=True)
    usual = learn_usual(seen.columns.whole(np.vstack)[0], source.column_edges) if seen.columns.parts else None
    return Fitted(source, detector, settings, usual)


def numbered(batches: Iterable[Any], first: int) -> Iterator[tuple[Any, np.ndarray]]:
    for batch in batches:
        yield batch, np.arange(first, first + len(batch))
        first += len(batch)
