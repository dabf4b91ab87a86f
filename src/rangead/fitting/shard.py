"""What one pass keeps of a shard of the normal data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rangead.detector import Features, Layout
from rangead.explanations import USUAL_ROWS
from rangead.fitting import split
from rangead.fitting.building import take_turn
from rangead.fitting.held import Held
from rangead.fitting.sample import Sample
from rangead.fitting.settings import Settings
from rangead.fitting.state import FitState
from rangead.source import Source
from rangead.support.notes import note

# The rows kept in memory: what fits in these bytes, but enough for a view and no more than helps.
SAMPLE_BYTES, FEWEST_ROWS, MOST_ROWS = 256 * 2**20, 3072, 32_768
FEWEST_WAITING = 200  # inputs with patches are large, but so many wait all the same
POSITION = 2**40  # a row's number is its input's, plus this for each earlier row of that input


def _capacity(size: int, settings: Settings) -> int:
    return settings.max_rows or int(np.clip(SAMPLE_BYTES // (4 * size), FEWEST_ROWS, MOST_ROWS))


def _among(inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.isin(rows % POSITION, inputs)


class Shard:
    """The inputs that may yet be held out wait in a sample."""

    def __init__(self, source: Source[Any], settings: Settings, holds_out: bool) -> None:
        size, needed = Layout(source.taps).size, split.rows_needed(settings)
        rows = max(_capacity(size, settings), 2 * needed)
        if source.has_positions:  # these wait as inputs, which are far smaller than their rows, and take no turns
            self.share, waiting = split.SEQUENCE_SHARE, max(split.MAX_SEQUENCES, needed)
        else:
            self.share, waiting = split.HELD_OUT_SHARE, split.held_out_count(rows, settings)
            waiting = max(waiting, min(split.ENOUGH_HELD_OUT, rows // 2))
            rows -= waiting * holds_out
        self.settings, self.unusable, self.states = settings, 0, [FitState(size, rows, settings.seed)]
        if size := Layout(source.patch_taps).size:
            self.states.append(FitState(size, _capacity(4 * size, settings), settings.seed))
        # Some spare ones, since copies among them count once.
        self.most_held, self.waiting = waiting, Sample(waiting + needed, settings.seed) if holds_out else None
        self.identities = Sample(rows + waiting + needed, settings.seed)
        self.sides, self.eligible = split.Split(np.empty(0, int), np.empty(0, int)), 0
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
            if self.waiting and not self.waiting.seen and part.patches:
                room = max(
                    FEWEST_WAITING, split.rows_needed(self.settings), SAMPLE_BYTES // part.patches[0].values.nbytes
                )
                self.waiting.size = min(self.waiting.size, room)
        if self.waiting and (wanted := self.identities.wants(numbers) & sound).any():
            self.identities.add(source.identities(batch if wanted.all() else batch[wanted]), numbers[wanted])
        numbers = numbers[sound]
        if self.waiting:
            self.waiting.add(part, numbers, partial(self._learn, source))
        else:
            self._learn(source, part, numbers)

    def merge(self, source: Source[Any], other: Shard) -> Shard:
        self.unusable += other.unusable
        for state, theirs in zip(self.states, other.states, strict=True):
            state.merge(theirs)
        self.columns.merge(other.columns)
        self.identities.merge(other.identities)
        if self.waiting and other.waiting:
            self.waiting.merge(other.waiting, partial(self._learn, source))
        return self

    def finish(self, source: Source[Any]) -> Iterator[Features]:
        """The held-out inputs. The others that waited join the state."""
        if self.waiting and self.waiting.seen:
            numbers = self.waiting.ordered(partial(self._learn, source))[1]
            identities, known = self.identities.whole(np.concatenate)
            eligible = np.isin(known, np.concatenate(numbers))
            sides = split.split_rows(
                identities,
                None,
                self.waiting.seen,
                self.settings,
                self.share,
                self.most_held,
                eligible,
                not source.has_positions,
            )
            self.sides = replace(sides, training=known[sides.training], held_out=known[sides.held_out])
            self.eligible = int(eligible[sides.training].sum())
            for part, places in self._waiting_among(self.sides.training):
                self._learn(source, part, places)
            for state in self.states:
                state.discard(partial(_among, np.delete(known, sides.training)))
        if not self.states[0].seen:
            cause = "every row gave NaN or infinite activations" if self.unusable else "it has no rows"
            raise ValueError(f"Cannot fit on this normal data: {cause}.")
        if self.unusable:
            note(f"Left out {self.unusable:,} normal rows with NaN or infinite activations.")
        return self._features(source, self.sides.held_out)

    def turns(self, source: Source[Any], known: np.ndarray) -> Iterator[Held]:
        """With few inputs, each of the others is held out in its turn."""
        first = None
        for turn in self.sides.turns(self.settings, self.eligible):
            first = first or _rows_of(Features.join(list(self._features(source, self.sides.held_out))))
            rows = [
                self._mixed(state.without(partial(_among, turn.held_out)), values, state)
                for state, (values, _) in zip(self.states, first, strict=True)
            ]
            yield take_turn(source, rows, known, self._features(source, turn.held_out), self.settings)

    def _mixed(self, others: np.ndarray, first: np.ndarray, state: FitState) -> np.ndarray:
        """The rows that were held out first join the sample at the rate at which it kept its own."""
        step = max(1, state.seen / state.capacity)
        picks = np.random.default_rng(self.settings.seed).permutation(len(first))[: round(len(first) / step)]
        return np.vstack([others, first[np.sort(picks)]])[: state.capacity]

    def _waiting_among(self, numbers: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        for part, places in self.waiting.parts if self.waiting else ():
            if (wanted := np.isin(places, numbers)).any():
                yield part[wanted], places[wanted]

    def _features(self, source: Source[Any], numbers: np.ndarray) -> Iterator[Features]:
        return (source.features(part) if source.has_positions else part for part, _ in self._waiting_among(numbers))

    def _usable(self, features: Features) -> tuple[Features, np.ndarray]:
        sound = features.sound
        self.unusable += int((~sound).sum())
        return features if sound.all() else features[sound], sound

    def _learn(self, source: Source[Any], part: Any, numbers: np.ndarray) -> None:
        if source.has_positions:
            part, sound = self._usable(source.features(part))
            numbers = numbers[sound]
        for state, (values, owners) in zip(self.states, _rows_of(part), strict=False):
            state.add(values, numbers[owners] + POSITION * (np.arange(len(owners)) - np.searchsorted(owners, owners)))


def _rows_of(part: Features) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each state: rows, and the input of each."""
    return [(part.values, part.owners), *([part.patch_rows()] if part.patches else [])]
