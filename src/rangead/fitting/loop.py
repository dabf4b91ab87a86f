"""One pass over normal data, for every Source, on one machine or on many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Layout
from rangead.explanations import USUAL_ROWS, Usual, learn_usual
from rangead.fitting import split
from rangead.fitting.calibration import calibrated
from rangead.fitting.sample import Sample
from rangead.fitting.settings import Settings
from rangead.fitting.state import FitState
from rangead.methods import counting_detector
from rangead.source import Source
from rangead.support import cluster
from rangead.support.notes import note

# The rows kept in memory: what fits in these bytes, but enough for a view and no more than helps.
SAMPLE_BYTES, FEWEST_ROWS, MOST_ROWS = 256 * 2**20, 2048, 32_768
POSITION = 2**40  # a row's number is its input's, plus this for each earlier row of that input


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
        if tuple(tap.plain() for tap in self.source.taps) != self.detector.taps or not explainable:
            raise ValueError("The guard's layers and its ranges do not belong together.")


def fit_source(
    source: Source[Any],
    data: Any,
    settings: Settings,
    calibration: Any = None,
    *,
    aside: np.ndarray | None = None,
    inputs_vary: bool = False,
    shards: int | None = None,
) -> Fitted:
    """Set the ranges from `data`, and the threshold from `calibration` or else a part of `data`.

    A source that itself learnt from the data has made the split already. It passes its held-out
    inputs as `calibration`, and their numbers in `data` as `aside`.
    """

    def observe(shard: Any, first: int) -> _Pass:
        seen = _Pass(source, settings, holds_out=calibration is None)
        with source.as_fitted(shard is not data):
            for batch, numbers in numbered(source.parts(shard, "Fitting"), first):
                if aside is not None and not (used := ~np.isin(numbers, aside)).all():
                    batch, numbers = batch[used], numbers[used]
                seen.add(source, batch, numbers)
        return seen

    def merge(seen: _Pass, other: _Pass) -> _Pass:
        with source.as_fitted(True):
            return seen.merge(source, other)

    seen = cluster.gather(data, observe, merge, shards, source.gpus)
    held = seen.finish(source)
    detector = _build(source, seen.state, settings, inputs_vary)
    rest = held if calibration is None else map(source.features, source.parts(calibration, "Calibrating"))
    # Inputs that cannot be checked never waited, but new ones like them will be false alarms.
    unchecked = seen.unusable / seen.waiting.seen if seen.waiting and not source.has_positions else 0
    detector = calibrated(detector, source, rest, settings, unchecked)
    usual = learn_usual(seen.columns.whole(np.vstack)[0], source.column_edges) if seen.columns.parts else None
    return Fitted(source, detector, settings, usual)


def numbered(batches: Iterable[Any], first: int) -> Iterator[tuple[Any, np.ndarray]]:
    for batch in batches:
        yield batch, np.arange(first, first + len(batch))
        first += len(batch)


class _Pass:
    """What is kept of one shard. The inputs that may yet be held out wait in a sample."""

    def __init__(self, source: Source[Any], settings: Settings, holds_out: bool) -> None:
        size, needed = Layout(source.taps).size, split.rows_needed(settings)
        rows = settings.max_rows or int(np.clip(SAMPLE_BYTES // (4 * size), FEWEST_ROWS, MOST_ROWS))
        rows = max(rows, 2 * needed)
        if source.has_positions:  # these wait as inputs, which are far smaller than their rows
            self.share, waiting = split.SEQUENCE_SHARE, max(split.MAX_SEQUENCES, needed)
        else:
            self.share, waiting = split.HELD_OUT_SHARE, split.held_out_count(rows, settings)
            if any(tap.pooled for tap in source.taps):
                waiting = max(waiting, min(split.FOR_LENGTHS, int(split.LENGTHS_SHARE * rows)))
            rows -= waiting * holds_out
        self.settings, self.unusable, self.state = settings, 0, FitState(size, rows, settings.seed)
        # Some spare ones, since copies among them count once.
        self.most_held, self.waiting = waiting, Sample(waiting + needed, settings.seed) if holds_out else None
        self.identities = Sample(rows + waiting + needed, settings.seed)
        self.columns = Sample(min(USUAL_ROWS, rows), settings.seed)

    def add(self, source: Source[Any], batch: Any, numbers: np.ndarray) -> None:
        if not len(batch):
            return
        wanted = self.columns.wants(numbers)
        if source.has_columns and wanted.any() and (table := source.column_values(batch[wanted])) is not None:
            finite = np.isfinite(table).all(axis=1)
            self.columns.add(table[finite], numbers[wanted][finite])
        part, sound = batch, np.ones(len(batch), bool)
        if not source.has_positions:
            part, sound = self._usable(source.features(batch))
        if self.waiting and (wanted := self.identities.wants(numbers) & sound).any():
            self.identities.add(source.identities(batch if wanted.all() else batch[wanted]), numbers[wanted])
        numbers = numbers[sound]
        if self.waiting:
            self.waiting.add(part, numbers, partial(self._learn, source))
        else:
            self._learn(source, part, numbers)

    def merge(self, source: Source[Any], other: "_Pass") -> "_Pass":
        self.unusable += other.unusable
        self.state.merge(other.state)
        self.columns.merge(other.columns)
        self.identities.merge(other.identities)
        if self.waiting and other.waiting:
            self.waiting.merge(other.waiting, partial(self._learn, source))
        return self

    def finish(self, source: Source[Any]) -> Iterator[Features]:
        """The held-out inputs. The others that waited join the state."""
        held = []
        if self.waiting and self.waiting.seen:
            parts, numbers = self.waiting.ordered(partial(self._learn, source))
            identities, known = self.identities.whole(np.concatenate)
            if (
                not source.has_positions
                and parts[0].lengths is not None
                and np.ptp(np.hstack([part.lengths for part in parts]))
            ):
                self.share = float(np.clip(split.FOR_LENGTHS / self.waiting.seen, self.share, split.LENGTHS_SHARE))
            eligible = np.isin(known, np.concatenate(numbers))
            sides = split.split_rows(
                identities, None, self.waiting.seen, self.settings, self.share, self.most_held, eligible
            )
            for part, places in zip(parts, numbers, strict=True):
                if (taught := np.isin(places, known[sides.training])).any():
                    self._learn(source, part[taught], places[taught])
                if (aside := np.isin(places, known[sides.held_out])).any():
                    held.append(part[aside])
            self.state.discard(lambda rows: np.isin(rows % POSITION, np.delete(known, sides.training)))
        if not self.state.seen:
            cause = "every row gave NaN or infinite activations" if self.unusable else "it has no rows"
            raise ValueError(f"Cannot fit on this normal data: {cause}.")
        if self.unusable:
            note(f"Left out {self.unusable:,} normal rows with NaN or infinite activations.")
        return (source.features(part) if source.has_positions else part for part in held)

    def _usable(self, features: Features) -> tuple[Features, np.ndarray]:
        sound = features.sound
        self.unusable += int((~sound).sum())
        return features if sound.all() else features[sound], sound

    def _learn(self, source: Source[Any], part: Any, numbers: np.ndarray) -> None:
        if source.has_positions:
            part, sound = self._usable(source.features(part))
            numbers = numbers[sound]
        owners = part.owners
        self.state.add(
            part.values, numbers[owners] + POSITION * (np.arange(len(owners)) - np.searchsorted(owners, owners))
        )


def _build(source: Source[Any], state: FitState, settings: Settings, inputs_vary: bool) -> Detector:
    rows, taps = state.shuffled(), tuple(tap.plain() for tap in source.taps)
    if inputs_vary and len(rows) > 1 and (rows.min(axis=0) == rows.max(axis=0)).all():
        raise ValueError(
            "Every watched neuron is constant although the inputs differ, so all scores would "
            "be equal. Check the model's weights, or choose other layers."
        )
    quantiles = state.quantiles(settings.tail)
    counting = counting_detector(taps, state.seen, quantiles, settings.widening, source.rounding)
    return settings.method.weigh(counting, rows, np.random.default_rng(settings.seed))
