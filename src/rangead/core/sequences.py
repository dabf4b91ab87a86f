"""From token scores to one score for a sequence, which means the same at every length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rangead.core.result import Report
from rangead.core.rule import CEILING
from rangead.core.threshold import Threshold

# Lengths that fewer sequences reach take the values of the last one that enough did.
ENOUGH = 30


@dataclass(eq=False)
class TokenReport(Report):
    """A Report for each sequence, and `[sequence, token]` arrays.

    Attributes:
        token_score: NaN for padding, and for the last generated token, which the model never reads.
        token_is_anomaly: Whether a token's score is above the threshold for single tokens.
    """

    token_score: Any
    token_is_anomaly: Any


@dataclass(frozen=True)
class Lengths:
    """Mean and spread of a normal sequence's mean token score, by its length."""

    mean: np.ndarray
    spread: np.ndarray

    def __post_init__(self) -> None:
        if self.mean.ndim != 1 or self.mean.shape != self.spread.shape or not len(self.mean):
            raise ValueError("the length statistics do not fit together")

    def standardise(self, means: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        at = np.clip(lengths, 1, len(self.mean)) - 1
        return np.asarray((means - self.mean[at]) / self.spread[at], np.float32)


def learn_lengths(sequences: Sequence[np.ndarray]) -> Lengths:
    """In a causal model every prefix is a sequence too, so each one informs all shorter lengths."""
    lengths = np.concatenate([np.arange(len(own)) for own in sequences])
    means = np.concatenate(
        [own.cumsum(dtype=np.float64) / np.arange(1, len(own) + 1) for own in sequences]
    )
    counts = np.bincount(lengths)
    mean = np.bincount(lengths, means) / counts
    spread = np.sqrt(np.bincount(lengths, (means - mean[lengths]) ** 2) / counts)
    known = counts >= min(ENOUGH, counts[0])
    return Lengths(mean[known], np.maximum(spread[known], 0.1 * np.median(spread[known])) + 0.01)


def sequence_report(
    tokens: Report, sound: np.ndarray, kept: np.ndarray, lengths: Lengths, threshold: Threshold
) -> TokenReport:
    """`tokens` and `sound` (its activations were finite) have an entry for each true one of `kept`."""
    owner, sizes = np.nonzero(kept)[0], kept.sum(axis=1)

    def total(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(kept), *values.shape[1:]))
        np.add.at(sums, owner, values)
        return sums

    divisor = np.maximum(sizes, 1)
    broken = (sizes == 0) | (total(~sound) > 0)
    score = np.where(
        broken, np.float32(CEILING), lengths.standardise(total(tokens.score) / divisor, sizes)
    )
    token_score, token_flags = np.full(kept.shape, np.nan, np.float32), np.zeros(kept.shape, bool)
    token_score[kept], token_flags[kept] = tokens.score, tokens.is_anomaly
    shares = total(tokens.fraction) / divisor, total(tokens.layer_fraction) / divisor[:, None]
    return TokenReport(
        score, threshold.p_values(score), score > threshold.cut, total(tokens.count).astype(np.int64),
        shares[0].astype(np.float32), shares[1].astype(np.float32), token_score, token_flags,
    )  # fmt: skip
