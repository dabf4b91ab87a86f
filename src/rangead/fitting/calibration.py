"""From the features of normal inputs that set nothing else to an alarm threshold."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Threshold
from rangead.fitting.lengths import lengths_of_inputs, lengths_of_prefixes, levelled
from rangead.fitting.settings import Settings
from rangead.fitting.split import alarm_rank, asked, rows_needed
from rangead.methods import CEILING
from rangead.source import Source

# Scores other than counts tie when this close: they move a little with the batch and the runtime.
TIE = 1e-4
# A hold-out of a few windows of correlated steps shows too little of how scores vary, so its
# threshold is moved out. Moving it further would hide plain spikes.
FEW_WINDOWS, MOST_STRETCH = 4, 0.3
FEWEST_SEQUENCES = 6  # two for the lengths and four for the threshold
MAX_POSITION_SCORES = 20_000  # they are saved, and more would not move their threshold


def calibrated(
    detector: Detector, source: Source[Any], features: Iterable[Features], settings: Settings, unchecked: float = 0
) -> Detector:
    """The same ranges, with the threshold that `settings` asks for.

    For each of these inputs, so many others were `unchecked` and left out before.
    """
    tie, neurons, by_rate = TIE * detector.fused, detector.layout.neurons, settings.by_rate
    if source.has_positions and settings.neuron_fraction is not None:
        raise ValueError("neuron_fraction is no threshold for sequences. Use false_alarm_rate.")
    # A series keeps its allowance for short histories, which takes more than its scores to learn.
    detector = detector if source.window else replace(detector, lengths=None, position_threshold=None)
    rows, sizes, outright = _scores(detector, source, features)
    lengths, outright = detector.lengths, outright + round(unchecked * len(rows))
    if source.has_positions:
        if len(rows) < FEWEST_SEQUENCES:
            raise ValueError(
                f"The thresholds need at least {FEWEST_SEQUENCES} held-out sequences, so about 30 normal ones; "
                f"got {len(rows)}."
            )
        random, third = np.random.default_rng(settings.seed), len(rows) // 3
        random.shuffle(rows)
        lengths, rows = lengths_of_prefixes(rows[:third]), rows[third:]
        single = random.permutation(np.concatenate(rows))[:MAX_POSITION_SCORES]
        detector = replace(detector, position_threshold=choose_threshold(single, settings, tie, neurons))
        rows, sizes, tie = [row.mean(dtype=np.float64) for row in rows], np.array(list(map(len, rows))), TIE
    elif detector.fused and not source.window:  # a count stays the paper's
        lengths = lengths_of_inputs(np.array(rows), sizes)
    scores, cut = np.array(rows), None
    if lengths and not source.window:
        if by_rate:
            lengths, cut = levelled(lengths, scores, sizes, settings)
        scores = lengths.standardise(scores, sizes)
    threshold = choose_threshold(scores, settings, tie, neurons, outright, cut)
    if source.window and by_rate:
        threshold = _stretched(threshold, stretch_for(source.window, len(threshold.reference)))
    return replace(detector, threshold=threshold, lengths=lengths)


def with_share_flagged(detector: Detector, source: Source[Any], features: Iterable[Features], share: float) -> Detector:
    """Move the cut to flag a share of these inputs. Not all are normal, so p-values stay."""
    scores = np.concatenate([np.empty(0), *(detector.judge(part, source.threads).score for part in features)])
    checked = scores[scores < (detector.lengths or detector).ceiling] if detector.fused else scores
    if not len(checked):
        raise ValueError("The calibration data has no rows with finite activations.")
    cut = min(_cut_for_share(scores, share), float(checked.max()))
    return replace(detector, threshold=replace(detector.threshold, cut=cut))


def choose_threshold(
    scores: np.ndarray, settings: Settings, tie: float, neurons: int, outright: int = 0, cut: float | None = None
) -> Threshold:
    """`outright` more normal inputs were flagged without a score. A `cut` has been found for the rate already."""
    rows, needed = len(scores) + outright, rows_needed(settings)
    if rows < needed:
        raise ValueError(f"{asked(settings)} needs {needed:,} calibration rows; got {rows:,}.")
    reference = np.sort(scores).astype(np.float32)
    reference += tie * np.maximum(1, np.abs(reference))
    if settings.contamination is not None:
        cut = _cut_for_share(scores, settings.contamination)
    elif settings.neuron_fraction is not None:
        cut = math.floor(settings.neuron_fraction * neurons + 1e-9)
    elif cut is None:
        cut = float(reference[-max(1, alarm_rank(rows, settings) - outright)])
    else:  # it was found in parts of the scores, each of which tells less than the whole would
        cut = float(np.float32(cut + tie * max(1, abs(cut))))
        outright = max(outright, alarm_rank(rows, settings) - 1 - int((reference > cut).sum()))
    return Threshold(np.append(reference, np.full(outright, max(CEILING, neurons + 1), np.float32)), cut, tie)


def stretch_for(window: int, steps: int) -> float:
    return 1 + min(MOST_STRETCH, (FEW_WINDOWS * window / steps) ** 2)


def _scores(detector: Detector, source: Source[Any], features: Iterable[Features]) -> tuple[list[Any], np.ndarray, int]:
    """Of the inputs that could be checked, the score or those of its rows, and the length; how many could not."""
    scores, sizes, outright = list[Any](), [], 0
    for part in features:
        found, sound = detector.judge(part, source.threads).score, part.sound
        scores += compress(part.by_input(found) if source.has_positions else found, sound)
        sizes.append((np.ones(len(part)) if part.lengths is None else part.lengths)[sound])
        outright += int((~sound).sum())
    if not scores:
        raise ValueError("The calibration data has no rows with finite activations.")
    return scores, np.concatenate(sizes), outright


def _cut_for_share(scores: np.ndarray, share: float) -> float:
    """The paper's default threshold: the highest `share` of these scores lies above it."""
    return float(np.float32(np.quantile(scores, 1 - share)))


def _stretched(threshold: Threshold, stretch: float) -> Threshold:
    """With the scores above the median further from it."""
    scores = np.append(threshold.reference, np.float32(threshold.cut))
    scores += np.float32(stretch - 1) * np.maximum(scores - np.median(threshold.reference), 0)
    return replace(threshold, reference=scores[:-1], cut=float(scores[-1]))
