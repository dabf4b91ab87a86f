"""Making a score mean the same whatever the length of the text, or history, behind it."""

from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored


@stored("lengths")
@dataclass(frozen=True)
class Lengths:
    """Entry i is for length i + 1, and the last one for all longer lengths too."""

    offset: np.ndarray
    spread: np.ndarray
    floor: float | None
    ceiling: float  # the score of an input that could not be checked

    def __post_init__(self) -> None:
        if self.offset.shape != self.spread.shape or not len(self.offset):
            raise ValueError("the length statistics do not fit together")

    def standardise(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        at = np.minimum(lengths, len(self.offset)) - 1
        standard = ((scores - self.offset[at]) / self.spread[at]).astype(np.float32)
        return standard if self.floor is None else np.maximum(standard, np.float32(self.floor))
