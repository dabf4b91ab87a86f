"""Learning what an input's length does to a whole score, so that the rate holds at every length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rangead.detector import Lengths
from rangead.fitting.settings import Settings
from rangead.fitting.split import alarm_rank, rows_needed
from rangead.methods import CEILING

ENOUGH = 30  # scores, for a mean and a spread
# The lengths are cut into up to so many bands, each with a cut of its own from so many expected alarms.
MOST_BANDS, ALARMS_PER_BAND = 5, 0.4
TAIL_SHARE = 0.15  # of a band's scores, whose spread says how far past the highest a cut must lie
# A band has few scores, and one gross one would lift its cut past every anomaly. So a score counts only up to the
# cut of all bands together, plus this share of that cut's distance from the median.
FURTHEST = 0.5
TAIL_MARGIN = 1.5  # that spread is uncertain, and too short a step costs more alarms than too long a one saves


def lengths_of_prefixes(sequences: Sequence[np.ndarray]) -> Lengths:
    """In a causal model every prefix is a sequence too, so each one informs all shorter lengths."""
    ends = np.concatenate([np.arange(len(scores)) for scores in sequences])
    means = np.concatenate([scores.cumsum(dtype=np.float64) for scores in sequences]) / (ends + 1)
    counts = np.bincount(ends)
    mean, known = np.bincount(ends, means) / counts, counts >= min(ENOUGH, counts[0])
    spread = np.sqrt(np.bincount(ends, (means - mean[ends]) ** 2) / counts)[known]
    edges = np.arange(1, len(spread), dtype=np.float32)
    return Lengths(edges, mean[known], np.maximum(spread, 0.1 * np.median(spread)) + 0.01, None, CEILING)


def levelled(
    table: Lengths, scores: np.ndarray, lengths: np.ndarray, settings: Settings
) -> tuple[Lengths, float | None]:
    """Shifted so that bands of lengths have their own cuts at one score, and that score if there are bands.

    A mean and a spread leave the tails unequal, and the tail alone sets the rate.
    """
    fewest = rows_needed(settings) if settings.confidence else max(ENOUGH, ALARMS_PER_BAND / settings.rate)
    entries = np.searchsorted(table.edges, lengths)
    for count in range(MOST_BANDS, 1, -1):
        ends = np.unique(np.quantile(entries, np.arange(1, count) / count, method="lower"))
        bands = np.searchsorted(ends, entries)
        if np.bincount(bands, minlength=len(ends) + 1).min() >= fewest:
            standard = table.standardise(scores, lengths)
            if not settings.confidence:
                middle, whole = np.median(standard), _cut(np.sort(standard), settings)
                standard = np.minimum(standard, whole + FURTHEST * (whole - middle))
            cuts = np.array([_cut(np.sort(standard[bands == band]), settings) for band in range(len(ends) + 1)])
            shifts = (cuts - cuts.mean())[np.searchsorted(ends, np.arange(len(table.offset)))]
            return replace(table, offset=table.offset + shifts * table.spread), float(cuts.mean())
    return table, None


def band_factors(
    edges: np.ndarray, scores: np.ndarray, lengths: np.ndarray, settings: Settings
) -> tuple[np.ndarray, float | None]:
    """As `levelled`, by a factor for each entry. Most scores are low, and a shift would reorder those."""
    ones = np.ones(len(edges) + 1, np.float32)
    bands, cut = levelled(Lengths(edges, 0 * ones, ones, None, CEILING), scores, lengths, settings)
    if cut is None or (cut + bands.offset).min() <= 0:
        return ones, None
    return (cut / (cut + bands.offset)).astype(np.float32), cut


def _cut(ascending: np.ndarray, settings: Settings) -> float:
    """Between two scores where a whole rank would miss the rate, or on an exponential tail past the highest."""
    if settings.confidence:
        return float(ascending[-alarm_rank(len(ascending), settings)])
    alarms, tail = settings.rate * (len(ascending) + 1), ascending[-round(TAIL_SHARE * len(ascending)) :]
    beyond = (tail[1:] - tail[0]).mean() * TAIL_MARGIN * max(0, -np.log(alarms))
    return float(np.quantile(ascending, 1 - settings.rate, method="weibull") + beyond)
