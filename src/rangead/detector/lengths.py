"""Making a score mean the same whatever the length of the text, or history, behind it."""

from dataclasses import dataclass

import numpy as np

from rangead.format.schema import stored


@stored("lengths")
@dataclass(frozen=True)
class Lengths:
    """Entry i is for lengths up to `edges[i]`, and one more entry for all longer ones."""

    edges: np.ndarray
    offset: np.ndarray
    spread: np.ndarray
    floor: float | None
    ceiling: float  # the score of an input that could not be checked

    def __post_init__(self) -> None:
        if not len(self.edges) + 1 == len(self.offset) == len(self.spread):
            raise ValueError("the length statistics do not fit together")

    def standardise(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.edges, lengths)
        standard = ((scores - self.offset[at]) / self.spread[at]).astype(np.float32)
        return standard if self.floor is None else np.maximum(standard, np.float32(self.floor))
