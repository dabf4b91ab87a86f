"""Steps as they were read, in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored


@stored("log")
@dataclass(frozen=True)
class Log:
    """An entry for each step."""

    moments: np.ndarray
    clock: np.ndarray  # the moments as the local clock shows them
    readings: np.ndarray  # [step, sensor]
    failed: np.ndarray  # [step, check]

    def __post_init__(self) -> None:
        if not len(self.moments) == len(self.clock) == len(self.readings) == len(self.failed):
            raise ValueError("the log's arrays do not fit together")

    def __len__(self) -> int:
        return len(self.moments)

    def __getitem__(self, steps: slice | np.ndarray) -> Log:
        return Log(*(array[steps] for array in vars(self).values()))

    @staticmethod
    def join(parts: Sequence[Log]) -> Log:
        return Log(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
