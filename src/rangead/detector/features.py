"""What a Source hands to a Detector."""

from dataclasses import dataclass
from typing import Any

import numpy as np

LONGEST = 1e9  # the length of an input whose length changes nothing


@dataclass(slots=True)
class Features:
    """Rows of values, and the input and position that each belongs to.

    Attributes:
        values: `[row, feature]`, in the order of `Layout`.
        kept: `[input, *position]`, with a row for each true entry. None if each input has one row.
        lengths: The positions that each input's score rests on. None if that changes nothing.
        output: What the model or the network made of these inputs.
    """

    values: np.ndarray
    kept: np.ndarray | None = None
    lengths: np.ndarray | None = None
    output: Any = None

    def __len__(self) -> int:
        return len(self.values if self.kept is None else self.kept)

    def __getitem__(self, inputs: np.ndarray) -> "Features":
        """Those for which `inputs` is true, without the output."""
        kept, lengths = (part if part is None else part[inputs] for part in (self.kept, self.lengths))
        return Features(self.values[inputs[self.owners]], kept, lengths)

    @staticmethod
    def join(parts: "list[Features]") -> "Features":
        """The inputs of all, with their rows in the first positions."""
        counts, kept, lengths = np.concatenate([np.bincount(p.owners, minlength=len(p)) for p in parts]), None, None
        if parts[0].kept is not None:
            kept = np.arange(counts.max()) < counts[:, None]
        if any(part.lengths is not None for part in parts):
            lengths = np.concatenate([part.known_lengths for part in parts])
        return Features(np.vstack([part.values for part in parts]), kept, lengths)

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
        return finite if self.kept is None else self.means(finite) == 1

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
