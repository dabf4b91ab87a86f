"""What one pass over normal data keeps: bounded in size, and mergeable across shards."""

import numpy as np

from rangead.core.settings import Settings
from rangead.core.threshold import rows_needed

SAMPLE_BYTES = 256 * 2**20
FEWEST_ROWS, MOST_ROWS = 2048, 32_768
TAIL_ROWS = 128
# Columns handled at once, so that no temporary is as large as the sample.
BLOCK = 256


class FitState:
    """A uniform sample of feature rows, and each feature's extremes among all other rows.

    Every row draws a random key and the lowest keys stay. So the sample does not depend on
    the order of the data, two samples merge into one, and its first rows by key are a random
    hold-out that has never touched the extremes.
    """

    def __init__(self, size: int, settings: Settings, shard: int | None = None) -> None:
        budget = int(np.clip(SAMPLE_BYTES // (4 * size), FEWEST_ROWS, MOST_ROWS))
        self.capacity = max(settings.max_rows or budget, 2 * rows_needed(settings))
        self.seen = 0
        self.unusable = 0
        self._random = np.random.default_rng([settings.seed, 0 if shard is None else shard + 1])
        # Spare rows let eviction run rarely. Untouched pages of this array take no memory.
        self._rows = np.empty((self.capacity + self.capacity // 4, size), np.float32)
        self._keys = np.empty(len(self._rows))
        self._filled = 0
        self._tails = np.empty((size, 0), np.float32)

    def add(self, features: np.ndarray) -> None:
        """Take in rows. One with NaN or infinity is counted and left out."""
        finite = np.isfinite(features).all(axis=1)
        if not finite.all():
            self.unusable += int((~finite).sum())
            features = features[finite]
        self.seen += len(features)
        self._store(features, self._random.random(len(features)))

    def merge(self, other: "FitState") -> "FitState":
        """Take in the state of another shard, which must have its own `shard` number."""
        self.seen += other.seen
        self.unusable += other.unusable
        self._keep_extremes(other._tails)
        self._store(other._rows[: other._filled], other._keys[: other._filled])
        return self

    def shuffled(self) -> np.ndarray:
        """The sample in random order. It is a view that the next `add` overwrites."""
        self._evict()
        rows, order = self._rows[: self._filled], np.argsort(self._keys[: self._filled])
        self._keys[: self._filled] = self._keys[order]
        for start in range(0, rows.shape[1], BLOCK):
            rows[:, start : start + BLOCK] = rows[order, start : start + BLOCK]
        return rows

    def quantiles(self, tail: float, held_out: int = 0) -> np.ndarray:
        """Lower and upper quantile of each feature, without the first `held_out` shuffled rows.

        Exact while the sample holds every row, or the quantile falls among the kept extremes.
        Otherwise they are the sample's.
        """
        rows = self._rows[held_out : self._filled]
        rank = tail * (self.seen - held_out - 1)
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

    def _store(self, rows: np.ndarray, keys: np.ndarray) -> None:
        while len(rows):
            if self._filled == len(self._rows):
                self._evict()
            count = min(len(rows), len(self._rows) - self._filled)
            self._rows[self._filled : self._filled + count] = rows[:count]
            self._keys[self._filled : self._filled + count] = keys[:count]
            self._filled += count
            rows, keys = rows[count:], keys[count:]

    def _evict(self) -> None:
        if self._filled <= self.capacity:
            return
        order = np.argpartition(self._keys[: self._filled], self.capacity)
        staying, leaving = order[: self.capacity], np.sort(order[self.capacity :])
        for start in range(0, len(leaving), 8 * TAIL_ROWS):
            self._keep_extremes(self._rows[leaving[start : start + 8 * TAIL_ROWS]].T)
        holes, movers = leaving[leaving < self.capacity], staying[staying >= self.capacity]
        self._rows[holes], self._keys[holes] = self._rows[movers], self._keys[movers]
        self._filled = self.capacity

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
        vars(self).update(state, _keys=state["_keys"].copy())
        self._rows = np.empty((len(self._keys), state["_rows"].shape[1]), np.float32)
        self._rows[: self._filled] = state["_rows"]
