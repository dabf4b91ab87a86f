"""From the features of normal inputs that set nothing else to an alarm threshold."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Lengths, Threshold
from rangead.fitting.settings import Settings
from rangead.fitting.split import asked, rows_needed
from rangead.methods import CEILING
from rangead.source import Source

# Scores other than counts tie when this close: they move a little with the batch and the runtime.
TIE = 1e-4
# A hold-out of a few windows of correlated steps shows too little of how scores vary, so its
# threshold is moved out. Moving it further would hide plain spikes.
FEW_WINDOWS, MOST_STRETCH = 4, 0.3
FEWEST_SEQUENCES = 6  # two for the lengths and four for the threshold
MAX_POSITION_SCORES = 20_000  # they are saved, and more would not move their threshold
ENOUGH_TO_A_LENGTH = 30  # lengths that fewer sequences reach count as the last one that enough did


def calibrated(detector: Detector, source: Source[Any], features: Iterable[Features], settings: Settings) -> Detector:
    """The same ranges, with the threshold that `settings` asks for."""
    tie, neurons = TIE * detector.fused, detector.layout.neurons
    if not source.has_positions:
        threshold = choose_threshold(_scores(detector, source, features), settings, tie, neurons)
        if source.window and settings.contamination is None and settings.neuron_fraction is None:
            threshold = _stretched(threshold, stretch_for(source.window, len(threshold.reference)))
        return replace(detector, threshold=threshold)
    if settings.neuron_fraction is not None:
        raise ValueError("neuron_fraction is no threshold for sequences. Use false_alarm_rate.")
    sequences = []
    for part in features:
        scores = detector.packed.judge(part.values, source.threads, np.asarray).score
        sequences += [row for row, ok in zip(part.by_input(scores), part.sound, strict=True) if ok]
    if len(sequences) < FEWEST_SEQUENCES:
        raise ValueError(
            f"The thresholds need at least {FEWEST_SEQUENCES} held-out sequences, so about 30 "
            f"normal ones; got {len(sequences)}."
        )
    random, third = np.random.default_rng(settings.seed), len(sequences) // 3
    random.shuffle(sequences)
    lengths, rest = _learn_lengths(sequences[:third]), sequences[third:]
    means = np.array([scores.mean(dtype=np.float64) for scores in rest])
    whole = lengths.standardise(means, np.array(list(map(len, rest))))
    single = random.permutation(np.concatenate(rest))[:MAX_POSITION_SCORES]
    return replace(
        detector,
        threshold=choose_threshold(whole, settings, TIE, neurons),
        position_threshold=choose_threshold(single, settings, tie, neurons),
        lengths=lengths,
    )


def with_share_flagged(detector: Detector, source: Source[Any], features: Iterable[Features], share: float) -> Detector:
    """Move the cut to flag a share of these inputs. Not all are normal, so p-values stay."""
    cut = _cut_for_share(_scores(detector, source, features), share)
    return replace(detector, threshold=replace(detector.threshold, cut=cut))


def choose_threshold(scores: np.ndarray, settings: Settings, tie: float, neurons: int) -> Threshold:
    rows, needed = len(scores), rows_needed(settings)
    if rows < needed:
        raise ValueError(f"{asked(settings)} needs {needed:,} calibration rows; got {rows:,}.")
    reference = np.sort(scores).astype(np.float32)
    reference += tie * np.maximum(1, np.abs(reference))
    if settings.contamination is not None:
        cut = _cut_for_share(scores, settings.contamination)
    elif settings.neuron_fraction is not None:
        cut = math.floor(settings.neuron_fraction * neurons + 1e-9)
    else:
        cut = float(reference[-_alarm_rank(rows, settings)])
    return Threshold(reference, cut, tie)


def stretch_for(window: int, steps: int) -> float:
    return 1 + min(MOST_STRETCH, (FEW_WINDOWS * window / steps) ** 2)


def _scores(detector: Detector, source: Source[Any], features: Iterable[Features]) -> np.ndarray:
    scores = [detector.judge(part, source.threads).score[part.sound] for part in features]
    if not sum(map(len, scores)):
        raise ValueError("The calibration data has no rows with finite activations.")
    return np.concatenate(scores)


def _cut_for_share(scores: np.ndarray, share: float) -> float:
    """The paper's default threshold: the highest `share` of these scores lies above it."""
    return float(np.float32(np.quantile(scores, 1 - share)))


def _alarm_rank(rows: int, settings: Settings) -> int:
    """k, for an alarm above the k-th highest calibration score."""
    if settings.confidence is None:
        return min(rows, max(1, math.floor(settings.rate * (rows + 1) + 1e-9)))
    from scipy.stats import binom

    chances = binom.cdf(np.arange(rows), rows, settings.rate)
    return int((chances <= 1 - settings.confidence + 1e-12).sum())


def _stretched(threshold: Threshold, stretch: float) -> Threshold:
    """With the scores above the median further from it."""
    scores = np.append(threshold.reference, np.float32(threshold.cut))
    scores += np.float32(stretch - 1) * np.maximum(scores - np.median(threshold.reference), 0)
    return replace(threshold, reference=scores[:-1], cut=float(scores[-1]))


def _learn_lengths(sequences: Sequence[np.ndarray]) -> Lengths:
    """In a causal model every prefix is a sequence too, so each one informs all shorter lengths."""
    ends = np.concatenate([np.arange(len(scores)) for scores in sequences])
    means = np.concatenate([scores.cumsum(dtype=np.float64) for scores in sequences]) / (ends + 1)
    counts = np.bincount(ends)
    mean = np.bincount(ends, means) / counts
    known = counts >= min(ENOUGH_TO_A_LENGTH, counts[0])
    spread = np.sqrt(np.bincount(ends, (means - mean[ends]) ** 2) / counts)[known]
    return Lengths(mean[known], np.maximum(spread, 0.1 * np.median(spread)) + 0.01, None, CEILING)
