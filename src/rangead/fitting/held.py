"""All that a threshold needs to know of held-out inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np

from rangead.detector import Detector, Features
from rangead.source import Source


@dataclass
class Held:
    penalties: np.ndarray  # [row, penalty], of the inputs that could be checked
    rows: np.ndarray  # how many each of those has
    lengths: np.ndarray
    outright: int  # the inputs that are flagged without a score
    of_turns: int = 0  # so many of the last inputs were scored by the guards of further turns
    peaks: list[float] = field(default_factory=list)  # the highest score in each one's map, if there are maps

    @staticmethod
    def of(table: np.ndarray) -> Held:
        checked = table[np.isfinite(table[:, 0])]
        return Held(checked[:, :-1], np.ones(len(checked), int), checked[:, -1], len(table) - len(checked))

    def table(self) -> np.ndarray:
        """For inputs of one row each: the penalties and the length, or infinity for an outright alarm."""
        outright = np.full((self.outright, self.penalties.shape[1] + 1), np.inf)
        return np.vstack([np.column_stack([self.penalties, self.lengths]), outright], dtype=np.float32)

    @staticmethod
    def join(parts: Sequence[Held], turns: Sequence[Held] = ()) -> Held:
        """A turn in which a table came out with other views than in the first is left out."""
        turns = [turn for turn in turns if turn.penalties.shape[1] == parts[0].penalties.shape[1]]
        penalties, rows, lengths, outright, _, peaks = zip(
            *(vars(part).values() for part in (*parts, *turns)), strict=True
        )
        of_turns = sum(len(turn.rows) for turn in turns)
        arrays = np.vstack(penalties), np.concatenate(rows), np.concatenate(lengths)
        return Held(*arrays, sum(outright), of_turns, list(chain.from_iterable(peaks)))


def measure(detector: Detector, source: Source[Any], features: Iterable[Features]) -> Held:
    parts = [Held(np.empty((0, max(detector.packed.terms, 1)), np.float32), np.empty(0, int), np.empty(0), 0)]
    for part in features:
        maps, last = detector.localizer.judge(part, source.threads) if detector.localizer else ([], None)
        penalties, owners = detector.packed.penalties(part.values, source.threads, last), part.owners
        sound = part.sound & (part.means(np.isfinite(penalties).all(axis=1)) == 1)
        rows = np.bincount(owners, minlength=len(part))
        parts.append(Held(penalties[sound[owners]], rows[sound], part.known_lengths[sound], int((~sound).sum())))
        parts[-1].peaks = [float(found.max()) for found in compress(maps, sound)]
    return Held.join(parts)
