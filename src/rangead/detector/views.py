"""A view: ranges in a basis of its own, one set for each group of normal rows."""

from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored


@stored("view")
@dataclass(frozen=True)
class View:
    """`(runs of features - centre) @ matrix` gives coordinates, then a lead per group.

    The group with the highest `lead + bias` is the nearest one and supplies the intervals.
    The penalty is the mean squared distance past them.
    """

    runs: np.ndarray  # [run, start or stop] in a row of features
    length_floor: float  # unless 0, each run is divided by sqrt(its squared length + this)
    centre: np.ndarray
    matrix: np.ndarray
    bias: np.ndarray
    low: np.ndarray  # [group, coordinate]
    high: np.ndarray

    def __post_init__(self) -> None:
        size, groups, lengths = len(self.centre), len(self.bias), np.diff(self.runs)
        shapes = (self.runs.shape[1], self.matrix.shape, self.low.shape, self.high.shape)
        if not groups or shapes != (2, (size, size + groups), (groups, size), (groups, size)):
            raise ValueError(f"a view's arrays do not fit together: {shapes}")
        if self.runs.min() < 0 or lengths.min() < 1 or lengths.sum() != size:
            raise ValueError("a view's runs do not add up to its size")
