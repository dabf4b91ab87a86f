"""From the features of normal inputs that set nothing else to an alarm threshold."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Fusion, FusionExpression, Threshold
from rangead.fitting.held import Held
from rangead.fitting.lengths import band_factors, lengths_of_prefixes, levelled
from rangead.fitting.settings import Settings
from rangead.fitting.split import alarm_rank, asked, rows_needed
from rangead.methods import CEILING, clump_of, learn_fusion, straight_fusion
from rangead.source import Source

# Scores other than counts tie when this close: they move a little with the batch and the runtime.
TIE = 1e-4
FEWEST_SEQUENCES = 6  # two for the lengths and four for the threshold
FUSION_FOLDS = 8
FEWEST_INDEPENDENT = 3  # scores of a series that the doubt is worked out for; more doubt would hide plain spikes
MAX_POSITION_SCORES = 20_000  # they are saved, and more would not move their threshold
MOST_KEPT = 20_000  # held-out inputs whose penalties are saved, unless the rate needs more


def calibrated(
    detector: Detector, source: Source[Any], held: Held, settings: Settings, fuses: bool = False
) -> Detector:
    """The same ranges, with the threshold that `settings` asks for. If it `fuses`, the fusion is learnt too."""
    tie, neurons, by_rate = TIE * detector.fused, detector.layout.neurons, settings.by_rate
    if source.has_positions and settings.neuron_fraction is not None:
        raise ValueError("neuron_fraction is no threshold for sequences. Use false_alarm_rate.")
    if not len(held.lengths):
        raise ValueError("The calibration data has no rows with finite activations.")
    fusion, scores, sizes = detector.fusion, held.penalties[:, 0], held.lengths
    if fusion:
        fusion = replace(fusion, factors=np.ones_like(fusion.factors))
        if fuses and source.window:  # its curves are too stiff to learn any one clump of steps
            fusion = learn_fusion(fusion, held.penalties, np.ones(len(sizes)), in_time_order=True)
            scores = fused_scores(fusion, held.penalties, sizes)
        elif fuses and not source.has_positions:
            fusion, scores = _learnt(fusion, held.penalties, sizes)
        else:
            fusion = straight_fusion(fusion.weights, held.penalties) if fuses else fusion
            scores = fused_scores(fusion, held.penalties, sizes)
    # A series keeps its allowance for short histories, which takes more than its scores to learn.
    lengths = detector.lengths if source.window else None
    position, cut = None, None
    if source.has_positions:
        rows = np.split(scores, held.rows.cumsum()[:-1])
        if len(rows) < FEWEST_SEQUENCES:
            raise ValueError(
                f"The thresholds need at least {FEWEST_SEQUENCES} held-out sequences, so about 30 normal ones; "
                f"got {len(rows)}."
            )
        random, third = np.random.default_rng(settings.seed), len(rows) // 3
        random.shuffle(rows)
        lengths, rows = lengths_of_prefixes(rows[:third]), rows[third:]
        single = random.permutation(np.concatenate(rows))[:MAX_POSITION_SCORES]
        position = choose_threshold(single, settings, tie, neurons)
        scores, sizes, tie = np.array([row.mean(dtype=float) for row in rows]), np.array(list(map(len, rows))), TIE
    elif fusion and len(fusion.edges) and by_rate:
        factors, cut = band_factors(fusion.edges, scores, sizes, settings)
        fusion, scores = replace(fusion, factors=factors), scores * factors[fusion.edges.searchsorted(sizes)]
    if lengths:
        if by_rate and not source.window:
            lengths, cut = levelled(lengths, scores, sizes, settings)
        scores = lengths.standardise(scores, sizes)
    threshold = choose_threshold(scores, settings, tie, neurons, held.outright, cut)
    if fusion and not source.has_positions:
        step = max(1, (len(held.rows) + held.outright) // max(MOST_KEPT, rows_needed(settings)))
        threshold = replace(threshold, held=held.table()[::step])
    if held.of_turns:
        threshold = replace(threshold, direct=scores[: -held.of_turns])
    if source.window and by_rate:
        threshold = _stretched(threshold, stretch_of(scores, settings.rate))
    if detector.localizer and held.peaks:
        peaks, of_patch = np.array(held.peaks), detector.localizer.detector.layout.neurons
        detector = with_map_threshold(detector, choose_threshold(peaks, settings, TIE, of_patch, held.outright))
    return replace(detector, fusion=fusion, threshold=threshold, position_threshold=position, lengths=lengths)


def with_map_threshold(detector: Detector, threshold: Threshold) -> Detector:
    assert detector.localizer
    inner = replace(detector.localizer.detector, threshold=threshold)
    return replace(detector, localizer=replace(detector.localizer, detector=inner))


def with_rate(detector: Detector, settings: Settings) -> Detector:
    """Move the cuts to another rank among the calibration scores that the detector holds."""

    def moved(threshold: Threshold) -> Threshold:
        reference = threshold.reference
        _check_enough(len(reference), settings)
        # Outright alarms stand in the list with a score that nothing can pass.
        highest = int(reference.searchsorted(_outright_score(detector.layout.neurons))) - 1
        return replace(
            threshold, cut=float(reference[min(len(reference) - alarm_rank(len(reference), settings), highest)])
        )

    position = detector.position_threshold
    if detector.localizer:
        detector = with_map_threshold(detector, with_rate(detector.localizer.detector, settings).threshold)
    return replace(detector, threshold=moved(detector.threshold), position_threshold=position and moved(position))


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
    _check_enough(rows := len(scores) + outright, settings)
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
    return Threshold(np.append(reference, np.full(outright, _outright_score(neurons), np.float32)), cut, tie)


def stretch_of(scores: np.ndarray, rate: float) -> float:
    """Correlated scores, in time order, tell as little of their tail as far fewer independent ones would.

    Given k of those above the median, an exponential tail of unknown scale reaches this much further than it seems to.
    """
    doubt = max(-math.log(2 * rate), 1e-9) / max(len(scores) / clump_of(scores) / 2, FEWEST_INDEPENDENT)
    return math.expm1(doubt) / doubt


def _outright_score(neurons: int) -> float:
    return max(CEILING, neurons + 1)


def _check_enough(rows: int, settings: Settings) -> None:
    if rows < (needed := rows_needed(settings)):
        raise ValueError(f"{asked(settings)} needs {needed:,} calibration rows; got {rows:,}.")


def _learnt(fusion: Fusion, penalties: np.ndarray, lengths: np.ndarray) -> tuple[Fusion, np.ndarray]:
    """The fusion, and each input's score under one that was learnt without it."""
    folds = np.arange(len(penalties)) % FUSION_FOLDS
    scores = np.empty(len(folds), np.float32)
    for fold in np.unique(folds):
        mine = folds == fold
        others = ~mine if folds.any() else mine
        trial = learn_fusion(fusion, penalties[others], lengths[others])
        scores[mine] = fused_scores(trial, penalties[mine], lengths[mine])
    # Copies of one input are in every fold. They must tie with the score that further copies will get.
    learnt = learn_fusion(fusion, penalties, lengths)
    final = fused_scores(learnt, penalties, lengths)
    order = np.argsort(final)
    tied = np.isclose(penalties[order[1:]], penalties[order[:-1]], TIE, 1e-7).all(axis=1)
    copies = np.append(order[1:][tied], order[:-1][tied])
    scores[copies] = final[copies]
    return learnt, scores


def fused_scores(fusion: Fusion, penalties: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.asarray(FusionExpression(fusion, np.asarray).score(np, penalties, lengths))


def _cut_for_share(scores: np.ndarray, share: float) -> float:
    """The paper's default threshold: the highest `share` of these scores lies above it."""
    return float(np.float32(np.quantile(scores, 1 - share)))


def _stretched(threshold: Threshold, stretch: float) -> Threshold:
    """With the scores above the median further from it."""
    scores = np.append(threshold.reference, np.float32(threshold.cut))
    scores += np.float32(stretch - 1) * np.maximum(scores - np.median(threshold.reference), 0)
    return replace(threshold, reference=scores[:-1], cut=float(scores[-1]))
