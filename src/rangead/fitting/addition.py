"""Adding normal inputs to a fitted guard, with a threshold that holds on the earlier and the new ones together."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Report, Threshold
from rangead.explanations import USUAL_ROWS, with_more
from rangead.fitting.calibration import MOST_KEPT, calibrated, fused_scores, with_map_threshold, with_rate
from rangead.fitting.held import Held, measure
from rangead.fitting.loop import Fitted, numbered
from rangead.fitting.sample import Sample
from rangead.fitting.settings import Settings
from rangead.fitting.shard import SAMPLE_BYTES
from rangead.fitting.split import MAX_HELD_OUT, rows_needed
from rangead.methods import FREQUENT_COUNT, MAX_VIEW_ROWS, counting_detector, extended
from rangead.source import Source
from rangead.support.notes import note

FEWEST_INPUTS = 200  # so many are kept, however large they are
# Without a fifth of few inputs a guard is clearly worse, and its scores would set too high a threshold.
FEWEST_FOLDS, MOST_FOLDS, FOLDS_TIMES_ROWS = 5, 20, 2000
# However long the history, so many new rows widen the ranges as if they were this share of it.
TELLING_ROWS, LEAST_SHARE = 100, 0.01
ALL_ALARMS = 0.9  # where this share of the new inputs is flagged, they were chosen for that
NEW_KIND = 0.7  # an input is of a new kind if new groups cut most of its penalties to this share
GROSS = 3  # times the threshold; a new input that stays so odd is like no other, and must not set the next one
BY_CHANCE = 0.01  # how often inputs like the earlier ones may pass for different ones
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
    sampled, rows = _sampled(parts, settings)
    random = np.random.default_rng([settings.seed, detector.rows])
    new = sampled if source.window else _without_copies(sampled, random)
    rows = math.ceil(rows * len(new) / len(sampled))
    weight = max(rows / (rows + detector.rows), LEAST_SHARE * min(rows / TELLING_ROWS, 1))

    unusual = _are_unusual(detector.judge(new, source.threads))

    def widened(earlier: Detector, values: np.ndarray, owners: np.ndarray, inputs: np.ndarray) -> Detector:
        picks = random.permutation(np.flatnonzero(inputs[owners]))[:MAX_VIEW_ROWS]
        values, tail, borders = values[picks], settings.tail / weight, earlier.borders
        if tail < 1:  # otherwise all of them fit into the tails
            quantiles = np.quantile(values, [tail, 1 - tail], axis=0)
            borders = counting_detector(earlier.taps, rows, quantiles, settings.widening, source.rounding).borders
        return extended(earlier, values, unusual[owners[picks]], weight, borders, random)

    def learnt(inputs: np.ndarray) -> Detector:
        if not inputs.any():
            return detector
        localizer = detector.localizer
        localizer = localizer and replace(localizer, detector=widened(localizer.detector, *new.patch_rows(), inputs))
        return replace(widened(detector, new.values, new.owners, inputs), localizer=localizer)

    def trials() -> Iterator[tuple[Detector, Features]]:
        for mine in tested:
            trial, part = learnt(~mine), new[mine & counted]
            peaks.extend(measure(trial, source, [part]).peaks if trial.localizer else ())
            yield trial, part

    final = replace(learnt(np.ones(len(new), bool)), rows=detector.rows + rows)
    # As at fit, the threshold rests only on scores from a guard that had not seen the input.
    # Neighbouring steps share a fold.
    row_count = len(new.values) + sum(len(single.values[0]) for single in new.patches or ())
    count = int(np.clip(FOLDS_TIMES_ROWS // row_count, FEWEST_FOLDS, FEWEST_FOLDS if source.window else MOST_FOLDS))
    folds = np.arange(len(new)) * count // len(new) if source.window else random.permutation(len(new)) % count
    counted = ~_are_usual_alarms(detector, final, source, new)
    needed = math.ceil(count * max(MAX_HELD_OUT, rows_needed(settings)) / len(new))
    tested = [folds == fold for fold in np.unique(folds[counted])[:needed]]
    peaks: list[float] = []
    if tested:
        share = 1 / (1 + detector.rows / (rows * counted.mean()))
        # A series' fusion was learnt from its steps in time order, which a mixture of old and new ones lacks.
        relearns = detector.threshold.held is not None and settings.by_rate and not source.window
        final = (_with_new_fusion if relearns else _with_merged_scores)(
            final, source, trials(), share, settings, random
        )
        if final.localizer:
            inner = final.localizer.detector
            inner = replace(inner, threshold=_merged(inner.threshold, [np.array(peaks)], share, random))
            final = with_map_threshold(final, (with_rate(inner, settings) if settings.by_rate else inner).threshold)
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
            of_patches = part.patches[0].values.nbytes if part.patches else 0
            most = min(settings.max_rows or MAX_VIEW_ROWS, SAMPLE_BYTES // (part.values[0].nbytes + of_patches))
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


def _without_copies(new: Features, random: np.random.Generator) -> Features:
    """As at fit, copies count once unless they are frequent. Those of one odd input would own the threshold."""
    marks = new.means(np.einsum("ij,j->i", new.values, random.standard_normal(new.values.shape[1], np.float32)))
    _, firsts, units, copies = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    return new[(copies[units] >= FREQUENT_COUNT) | (firsts[units] == np.arange(len(new)))]


def _are_unusual(report: Report[np.ndarray]) -> np.ndarray:
    """The flagged inputs, and those at p-values that are commoner than among normal ones, by Smirnov's test."""
    ascending = np.sort(report.p_value)
    excess = np.arange(1, 1 + len(report)) / len(report) - ascending
    differs = 2 * len(report) * max(excess.max(), 0) ** 2 > -math.log(BY_CHANCE)
    return report.is_anomaly | (differs & (report.p_value <= ascending[excess.argmax()]))


def _are_usual_alarms(before: Detector, after: Detector, source: Source[Any], new: Features) -> np.ndarray:
    """Cleared alarms that are no new kind and score as normal inputs did. Counted twice, they would blunt the alarm."""
    report, threshold = before.judge(new, source.threads), before.threshold
    grouped = [1 + at for at, view in enumerate(before.views) if view.kind == "groups"]
    highest = threshold.reference[threshold.reference < (before.lengths or before).ceiling].max(initial=threshold.cut)
    first, second = (
        new.means(each.packed.penalties(new.values, source.threads)[:, grouped]) for each in (before, after)
    )
    scattered = 2 * (second < NEW_KIND * first).sum(axis=1) < len(grouped)
    return scattered & (report.score <= highest) & (report.is_anomaly.mean() >= ALL_ALARMS)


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
    added = Held.join([measure(trial, source, [part]) for trial, part in trials]).table()
    adapting = [True, *(view.kind != "fixed" for view in detector.views), *[True] * bool(detector.localizer)]
    # They count as outright alarms, so the stated rate allows for them.
    added[fused_scores(detector.fusion, added[:, :-1] * adapting, added[:, -1]) > GROSS * detector.threshold.cut] = (
        np.inf
    )
    tables = detector.threshold.held, added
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
    (by_input, by_row), position = zip(*found, strict=True), detector.position_threshold
    if source.window and detector.fused:  # the steps in which a change came stay gross, and must not set the threshold
        by_input = tuple(
            np.where(part > GROSS * detector.threshold.cut, detector.threshold.cut, part) for part in by_input
        )
    detector = replace(
        detector,
        threshold=_merged(detector.threshold, by_input, share, random),
        position_threshold=position and _merged(position, by_row, share, random),
    )
    return with_rate(detector, settings) if settings.by_rate else detector


def _merged(threshold: Threshold, parts: Iterable[np.ndarray], share: float, random: np.random.Generator) -> Threshold:
    scores = np.sort(np.concatenate(list(parts), dtype=np.float32))
    scores += np.float32(threshold.tie) * np.maximum(1, np.abs(scores))
    return Threshold(np.sort(_mixed(threshold.reference, scores, share, random)), threshold.cut, threshold.tie)


def _mixed(earlier: np.ndarray, new: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Entries of both, evenly spaced in their order of scores, so that the new ones make up this `share`."""
    total = max(len(earlier), int(min(len(earlier) / (1 - share), len(new) / share, MOST_KEPT)))
    count = min(int(total * share + random.random()), total)
    picks = ((earlier, total - count), (new, count))
    return np.concatenate(
        [part[((np.arange(k) + random.random()) * len(part) // max(k, 1)).astype(int)] for part, k in picks]
    )
