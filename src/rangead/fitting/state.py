"""What one pass over normal data keeps: bounded in size, and mergeable across shards."""

from collections.abc import Callable

import numpy as np

from rangead.fitting.sample import random_keys

# Each feature's extremes that are kept, on each side: exact borders up to 127 / quantile rows.
TAIL_ROWS = 128
# Columns handled at once, so that no temporary is as large as the sample.
BLOCK = 256


class FitState:
    """A uniform sample of feature rows, and each feature's extremes among all other rows.

    Every row's number gives it a random key and the lowest keys stay. So the sample does not depend on how
    the data is batched or sharded, and two samples merge into one.
    """

    def __init__(self, size: int, capacity: int, seed: int) -> None:
        self.capacity, self.seed, self.seen = capacity, seed, 0
        # Spare rows let eviction run rarely. Untouched pages of this array take no memory.
        self._rows = np.empty((self.capacity + self.capacity // 4, size), np.float32)
        self._numbers = np.empty(len(self._rows), np.int64)
        self._filled = 0
        self._tails = np.empty((size, 0), np.float32)

    def add(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        self.seen += len(rows)
        self._store(rows, numbers)

    def merge(self, other: FitState) -> None:
        self.seen += other.seen
        self._keep_extremes(other._tails)
        self._store(other._rows[: other._filled], other._numbers[: other._filled])

    def shuffled(self) -> np.ndarray:
        """The sample in random order. It is a view that the next `add` overwrites."""
        self._evict()
        rows, order = self._rows[: self._filled], np.argsort(self._keys())
        self._numbers[: self._filled] = self._numbers[order]
        for start in range(0, rows.shape[1], BLOCK):
            rows[:, start : start + BLOCK] = rows[order, start : start + BLOCK]
        return rows

    def quantiles(self, tail: float) -> np.ndarray:
        """Lower and upper quantile of each feature.

        Exact while the sample holds every row, or the quantile falls among the kept extremes.
        Otherwise they are the sample's.
        """
        rows = self._rows[: self._filled]
        rank = tail * (self.seen - 1)
        exact = self.seen - self._filled <= 2 * TAIL_ROWS or rank + 1 < TAIL_ROWS
        if not exact:
            rank = tail * (len(rows) - 1)
        whole, part = int(rank), rank % 1
        borders = np.empty((2, rows.shape[1]))
        for start in range(0, rows.shape[1], BLOCK):
            block = slice(start, start + BLOCK)
            values = np.hstack([rows[:, block].T, self._tails[block, : None if exact else 0]])
            values = np.sort(np.ascontiguousarray(values), axis=1)
            for side, ordered in enumerate((values, values[:, ::-1])):
                pair = ordered[:, whole : whole + 2].astype(np.float64)
                borders[side, block] = pair[:, 0] + part * (pair[:, -1] - pair[:, 0])
        return borders

    def discard(self, unwanted: Callable[[np.ndarray], np.ndarray]) -> None:
        """Rows of the sample, by their numbers."""
        gone = unwanted(self._numbers[: self._filled])
        self.seen -= int(gone.sum())
        self._keep(np.flatnonzero(~gone))

    def without(self, unwanted: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A copy of the sample's other rows."""
        return self._rows[np.flatnonzero(~unwanted(self._numbers[: self._filled]))]

    def _keys(self) -> np.ndarray:
        return random_keys(self._numbers[: self._filled], self.seed)

    def _keep(self, staying: np.ndarray) -> None:
        """Fill the holes among the first rows with the rows after them."""
        self._filled = len(staying)
        holes, movers = np.setdiff1d(np.arange(self._filled), staying), staying[staying >= self._filled]
        self._rows[holes], self._numbers[holes] = self._rows[movers], self._numbers[movers]

    def _store(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        while len(rows):
            if self._filled == len(self._rows):
                self._evict()
            count = min(len(rows), len(self._rows) - self._filled)
            self._rows[self._filled : self._filled + count] = rows[:count]
            self._numbers[self._filled : self._filled + count] = numbers[:count]
            self._filled += count
            rows, numbers = rows[count:], numbers[count:]

    def _evict(self) -> None:
        if self._filled <= self.capacity:
            return
        order = np.argpartition(self._keys(), self.capacity)
        staying, leaving = order[: self.capacity], np.sort(order[self.capacity :])
        for start in range(0, len(leaving), 8 * TAIL_ROWS):
            self._keep_extremes(self._rows[leaving[start : start + 8 * TAIL_ROWS]].T)
        self._keep(staying)

    def _keep_extremes(self, values: np.ndarray) -> None:
        tails = np.ascontiguousarray(np.hstack([self._tails, values]))
        if tails.shape[1] > 2 * TAIL_ROWS:
            tails.sort(axis=1)
            tails = np.hstack([tails[:, :TAIL_ROWS], tails[:, -TAIL_ROWS:]])
        self._tails = tails

    def __getstate__(self) -> dict[str, object]:
        # A shard's state travels between machines; the unfilled rows need not.
        self._evict()
        return vars(self) | {"_rows": self._rows[: self._filled]}

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        vars(self).update(state, _numbers=state["_numbers"].copy())
        self._rows = np.empty((len(self._numbers), state["_rows"].shape[1]), np.float32)
        self._rows[: self._filled] = state["_rows"]
