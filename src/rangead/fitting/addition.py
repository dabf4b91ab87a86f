"""Adding normal inputs to a fitted guard, with a threshold that holds on the earlier and the new ones together."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Threshold
from rangead.explanations import USUAL_ROWS, with_more
from rangead.fitting.calibration import MOST_KEPT, calibrated, fused_scores, with_rate
from rangead.fitting.held import Held, measure
from rangead.fitting.loop import Fitted, numbered
from rangead.fitting.sample import Sample
from rangead.fitting.settings import Settings
from rangead.fitting.shard import SAMPLE_BYTES
from rangead.fitting.split import MAX_HELD_OUT, rows_needed
from rangead.methods import FREQUENT_COUNT, MAX_VIEW_ROWS, counting_detector, extended
from rangead.source import Source
from rangead.support.notes import note

FOLDS, FEWEST_INPUTS = 5, 200  # so many inputs are kept, however large they are
# However long the history, so many new rows widen the ranges as if they were this share of it.
TELLING_ROWS, LEAST_SHARE = 100, 0.01
ALL_ALARMS = 0.9  # where this share of the new inputs is flagged, they were chosen for that
NOTABLE = 0.2  # the user is told if this share of them stays flagged


def fit_more(fitted: Fitted, batches: Iterable[Any]) -> Fitted:
    source, settings = fitted.source, fitted.settings
    columns = Sample(USUAL_ROWS, settings.seed)

    def parts() -> Iterator[Features]:
        pieces = (piece for whole in batches for piece in source.pieces(source.varied(whole)))
        for batch, numbers in numbered(pieces, 0):
            if len(batch):
                yield (features := source.features(batch))
                if fitted.usual and (table := source.column_values(batch)) is not None:
                    columns.add(table[features.sound], numbers[features.sound])

    detector = with_inputs(fitted.detector, source, parts(), settings)
    share = 1 - fitted.detector.rows / detector.rows
    usual = with_more(fitted.usual, columns.whole(np.vstack)[0], share) if fitted.usual and columns.parts else None
    return replace(fitted, detector=detector, usual=usual or fitted.usual)


def with_inputs(detector: Detector, source: Source[Any], parts: Iterable[Features], settings: Settings) -> Detector:
    new, rows = _sampled(parts, settings)
    random = np.random.default_rng([settings.seed, detector.rows])

    weight = max(rows / (rows + detector.rows), LEAST_SHARE * min(rows / TELLING_ROWS, 1))

    def learnt(values: np.ndarray) -> Detector:
        if not len(values):
            return detector
        values, tail = values[random.permutation(len(values))[:MAX_VIEW_ROWS]], settings.tail / weight
        borders = detector.borders
        if tail < 1:  # otherwise all of them fit into the tails
            quantiles = np.quantile(values, [tail, 1 - tail], axis=0)
            borders = counting_detector(detector.taps, rows, quantiles, settings.widening, source.rounding).borders
        return extended(detector, values, weight, borders, random)

    # As at fit, the threshold rests only on scores from a guard that had not seen the input.
    folds, counted = _folds(new, source.window, random), ~_are_usual_alarms(detector, source, new)
    needed = math.ceil(FOLDS * max(MAX_HELD_OUT, rows_needed(settings)) / len(new))
    tested = [folds == fold for fold in np.unique(folds[counted])[:needed]]
    trials = ((learnt(new[~mine].values), new[mine & counted]) for mine in tested)
    final = replace(learnt(new.values), rows=detector.rows + rows)
    if tested:
        share = 1 / (1 + detector.rows / (rows * counted.mean()))
        relearns = detector.threshold.held is not None and settings.by_rate
        final = (_with_new_fusion if relearns else _with_merged_scores)(final, source, trials, share, settings, random)
    if (flagged := int(final.judge(new, source.threads).is_anomaly.sum())) > max(NOTABLE, 2 * settings.rate) * len(new):
        note(
            f"{flagged:,} of {len(new):,} new inputs are still flagged, since too few others are like them. "
            "Add more of their kind, or fit again."
        )
    return final


def _sampled(parts: Iterable[Features], settings: Settings) -> tuple[Features, int]:
    """As many of the inputs as fit in memory, in their order; and the number of rows that all had."""
    sample, rows, unchecked = Sample(0, settings.seed), 0, 0
    for part, numbers in numbered(parts, 0):
        sound = part.sound
        part, unchecked = part[sound], unchecked + int((~sound).sum())
        if len(part):
            most = min(settings.max_rows or MAX_VIEW_ROWS, SAMPLE_BYTES // part.values[0].nbytes)
            sample.size = sample.size or max(FEWEST_INPUTS, most * len(part) // len(part.values))
            sample.add(part, numbers[sound])
            rows += len(part.values)
    if not rows:
        raise ValueError(
            f"Cannot add this data: {'every input is flagged outright' if unchecked else 'it has no rows'}."
        )
    if unchecked:
        note(f"Left out {unchecked:,} inputs that cannot be checked. Inputs like them are still flagged.")
    return sample.whole(Features.join)[0], rows


def _folds(new: Features, window: int, random: np.random.Generator) -> np.ndarray:
    """Neighbouring steps share a fold, and so do copies, unless they are frequent enough to come again."""
    if window:
        return np.arange(len(new)) * FOLDS // len(new)
    marks = new.means(new.values @ random.standard_normal(new.values.shape[1], np.float32))
    _, units, copies = np.unique(marks, return_inverse=True, return_counts=True)
    return np.where(copies[units] < FREQUENT_COUNT, random.permutation(len(copies))[units], np.arange(len(new))) % FOLDS


def _are_usual_alarms(detector: Detector, source: Source[Any], new: Features) -> np.ndarray:
    """Cleared alarms that score as normal inputs did before. Counted twice, they would blunt the threshold."""
    report, threshold = detector.judge(new, source.threads), detector.threshold
    scored = threshold.reference[threshold.reference < (detector.lengths or detector).ceiling]
    return (report.is_anomaly.mean() >= ALL_ALARMS) & (report.score <= scored.max(initial=threshold.cut))


def _with_new_fusion(
    detector: Detector,
    source: Source[Any],
    trials: Iterable[tuple[Detector, Features]],
    share: float,
    settings: Settings,
    random: np.random.Generator,
) -> Detector:
    """A view in which the new inputs stand out comes to count for less, and the others keep their edge."""
    assert detector.threshold.held is not None and detector.fusion
    tables = detector.threshold.held, Held.join([measure(trial, source, [part]) for trial, part in trials]).table()
    earlier, new = (table[fused_scores(detector.fusion, table[:, :-1], table[:, -1]).argsort()] for table in tables)
    return calibrated(
        detector, source, Held.of(random.permutation(_mixed(earlier, new, share, random))), settings, True
    )


def _with_merged_scores(
    detector: Detector,
    source: Source[Any],
    trials: Iterable[tuple[Detector, Features]],
    share: float,
    settings: Settings,
    random: np.random.Generator,
) -> Detector:
    """Where scores keep their meaning: a count, a mean over tokens, or a cut that no rate has set."""
    found = [
        [trial.judge(part, source.threads).score, trial.packed.judge(part.values, source.threads, np.asarray, 0).score]
        for trial, part in trials
    ]

    def merged(threshold: Threshold, parts: Iterable[np.ndarray]) -> Threshold:
        scores = np.sort(np.concatenate(list(parts)))
        scores += np.float32(threshold.tie) * np.maximum(1, np.abs(scores))
        return Threshold(np.sort(_mixed(threshold.reference, scores, share, random)), threshold.cut, threshold.tie)

    (by_input, by_row), position = zip(*found, strict=True), detector.position_threshold
    detector = replace(
        detector,
        threshold=merged(detector.threshold, by_input),
        position_threshold=position and merged(position, by_row),
    )
    return with_rate(detector, settings) if settings.by_rate else detector


def _mixed(earlier: np.ndarray, new: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Entries of both, evenly spaced in their order of scores, so that the new ones make up this `share`."""
    total = max(len(earlier), int(min(len(earlier) / (1 - share), len(new) / share, MOST_KEPT)))
    count = min(int(total * share + random.random()), total)
    picks = ((earlier, total - count), (new, count))
    return np.concatenate(
        [part[((np.arange(k) + random.random()) * len(part) // max(k, 1)).astype(int)] for part, k in picks]
    )
