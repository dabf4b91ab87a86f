"""A view: ranges in coordinates of its own, one set for each group of normal rows."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rangead.format.schema import stored


@stored("view")
@dataclass(frozen=True)
class View:
    """Runs of features are scaled, bent by their `ramps` if there are any, and centred.

    `matrix` then gives a lead for each group. If it is wider than that, it first gives new
    coordinates. The group with the highest `lead + bias` is the nearest one and supplies the
    intervals. The penalty is the mean distance past them, or the mean of its square.
    """

    runs: np.ndarray  # [run, start or stop] in a row of features
    length_floor: float  # unless 0, each run is divided by sqrt(its squared length + this)
    ramps: np.ndarray  # as `ramps_through` gives them
    centre: np.ndarray
    matrix: np.ndarray
    bias: np.ndarray
    low: np.ndarray  # [group, coordinate]
    high: np.ndarray
    squared: bool
    # What it was learnt from, which says how more rows extend it. No score depends on this.
    kind: Literal["groups", "patches", "tails", "favourites", "counts", "fixed"] = "groups"
    # Unless empty, this is taken off before the runs are scaled, so that directions are seen from there.
    origin: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def __post_init__(self) -> None:
        size, groups, lengths = len(self.centre), len(self.bias), np.diff(self.runs)
        shapes = (self.runs.shape[1], self.ramps.shape[::2], self.matrix.shape, self.high.shape)
        if not groups or shapes != (2, (4, size), (size, self.mapped + groups), self.low.shape):
            raise ValueError(f"a view's arrays do not fit together: {shapes}")
        if self.low.shape != (groups, self.mapped or size) or self.mapped < 0:
            raise ValueError("a view's intervals do not fit its coordinates")
        if self.runs.min() < 0 or lengths.min() < 1 or lengths.sum() != size or len(self.origin) not in (0, size):
            raise ValueError("a view's runs do not add up to its size")

    @property
    def mapped(self) -> int:
        """How many new coordinates the matrix gives."""
        return self.matrix.shape[1] - len(self.bias)
