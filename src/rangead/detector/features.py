"""What a Source hands to a Detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

LONGEST = 1e9  # the length of an input whose length changes nothing


class Patches(NamedTuple):
    """The places of inputs that have one `size`, on a coarser `grid`."""

    values: Any  # [input, patch, channel]
    real: Any  # None, or [input, patch] and false for padding
    grid: Sequence[Any]
    size: Sequence[Any]

    @property
    def rows(self) -> np.ndarray:
        return self.values.reshape(-1, self.values.shape[2]) if self.real is None else self.values[self.real]

    def singles(self) -> list[Patches]:
        """Copies, so that one that is kept does not keep its batch."""
        real = [None] * len(self.values) if self.real is None else self.real[:, None]
        return [Patches(rows[None].copy(), kept, *self[2:]) for rows, kept in zip(self.values, real, strict=True)]


@dataclass(slots=True)
class Features:
    """Rows of values, and the input and position that each belongs to.

    Attributes:
        values: `[row, feature]`, in the order of `Layout`.
        kept: `[input, *position]`, with a row for each true entry. None if each input has one row.
        lengths: The positions that each input's score rests on. None if that changes nothing.
        output: What the model or the network made of these inputs.
        patches: Those of each input, for a guard that localizes.
    """

    values: np.ndarray
    kept: np.ndarray | None = None
    lengths: np.ndarray | None = None
    output: Any = None
    patches: list[Patches] | None = None

    def __len__(self) -> int:
        return len(self.values if self.kept is None else self.kept)

    def __getitem__(self, inputs: np.ndarray) -> Features:
        """Those for which `inputs` is true, without the output."""
        kept, lengths = (part if part is None else part[inputs] for part in (self.kept, self.lengths))
        patches = self.patches and list(compress(self.patches, inputs))
        return Features(self.values[inputs[self.owners]], kept, lengths, None, patches)

    @staticmethod
    def join(parts: list[Features]) -> Features:
        """The inputs of all, with their rows in the first positions."""
        counts, kept, lengths = np.concatenate([np.bincount(p.owners, minlength=len(p)) for p in parts]), None, None
        if parts[0].kept is not None:
            kept = np.arange(counts.max()) < counts[:, None]
        if any(part.lengths is not None for part in parts):
            lengths = np.concatenate([part.known_lengths for part in parts])
        patches = [single for part in parts for single in part.patches or ()] or None
        return Features(np.vstack([part.values for part in parts]), kept, lengths, None, patches)

    @property
    def known_lengths(self) -> np.ndarray:
        return np.full(len(self), LONGEST) if self.lengths is None else self.lengths

    @property
    def owners(self) -> np.ndarray:
        """Each row's input, ascending."""
        return np.arange(len(self.values)) if self.kept is None else np.nonzero(self.kept)[0]

    @property
    def sound(self) -> np.ndarray:
        """Whether each input has rows, and all of them are finite."""
        finite = np.isfinite(self.values).all(axis=1)
        if self.patches:
            finite &= [np.isfinite(single.rows).all() for single in self.patches]
        return finite if self.kept is None else self.means(finite) == 1

    def patch_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """A row for each real patch, and the input that each belongs to."""
        rows = [single.rows for single in self.patches or ()]
        return np.vstack(rows), np.repeat(np.arange(len(rows)), list(map(len, rows)))

    def means(self, by_row: np.ndarray) -> np.ndarray:
        """For each input, the mean over its rows; 0 if it has none."""
        if self.kept is None:
            return by_row
        owners, sums = self.owners, np.zeros((len(self), *by_row.shape[1:]))
        np.add.at(sums, owners, by_row)
        return (sums.T / np.maximum(np.bincount(owners, minlength=len(self)), 1)).T

    def by_input(self, by_row: np.ndarray) -> list[np.ndarray]:
        return np.split(by_row, np.bincount(self.owners, minlength=len(self)).cumsum())[:-1]

    def placed(self, by_row: np.ndarray, elsewhere: float) -> np.ndarray:
        """As `[input, *position]`."""
        assert self.kept is not None
        grid = np.full(self.kept.shape, elsewhere, by_row.dtype)
        grid[self.kept] = by_row
        return grid
