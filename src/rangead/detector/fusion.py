"""How the penalties of the raw ranges and of each view add up to a score."""

from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored


@stored("fusion")
@dataclass(frozen=True)
class Fusion:
    """A penalty's level is log(1 + penalty / unit), times a gain and plus an offset for the input's length.

    The score is a root of the weighted sum of the levels, each put through its curve.
    """

    weights: np.ndarray
    units: np.ndarray
    edges: np.ndarray  # entry i is for lengths up to `edges[i]`, and the last one for all longer ones too
    gains: np.ndarray  # [entry, penalty]
    offsets: np.ndarray
    ramps: np.ndarray  # as `ramps_through` gives them
    power: float  # of the root
    factors: np.ndarray  # [entry]: of the score, so that every band of lengths has the same rate

    def __post_init__(self) -> None:
        count, tables = len(self.weights), {self.gains.shape, self.offsets.shape}
        if (
            self.ramps.shape[::2] != (4, count)
            or len(self.units) != count
            or tables != {(len(self.edges) + 1, count)}
            or len(self.factors) != len(self.gains)
        ):
            raise ValueError("the fusion's arrays do not fit together")

    @staticmethod
    def blank(weights: np.ndarray, power: float = 1) -> Fusion:
        """Every score is 0, until the curves are learnt."""
        ones = np.ones((1, len(weights)), np.float32)
        return Fusion(
            weights,
            ones[0],
            np.empty(0, np.float32),
            ones,
            0 * ones,
            np.zeros((4, 1, len(weights)), np.float32),
            power,
            np.ones(1, np.float32),
        )
