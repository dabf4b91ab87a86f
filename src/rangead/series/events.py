"""Finding the few events in a history, such as a holiday or an outage, that would set its threshold on their own."""

import numpy as np

from rangead.detector import Fusion
from rangead.fitting import fused_scores, stretch_of
from rangead.methods import clump_of, learn_fusion

MOST_EVENTS, MOST_SHARE = 3, 0.2  # of the steps; more are part of what is normal
GROSS = 2.3  # times the threshold that the other steps would give
CALM = 0.8  # an event lasts while its scores stay above those of this share of the steps


def find_events(fusion: Fusion, penalties: np.ndarray, rate: float) -> list[slice]:
    """From the held-out penalties of steps in time order. An event has enough gross steps to move the threshold."""
    steps, events = np.arange(len(penalties)), list[slice]()

    def scores_without(left_out: list[slice]) -> tuple[np.ndarray, np.ndarray]:
        others = np.delete(steps, np.r_[:0, *left_out])
        learnt = learn_fusion(fusion, penalties[others], np.ones(len(others)), in_time_order=True)
        return fused_scores(learnt, penalties, steps), others

    scores, others = scores_without([])
    while len(events) < MOST_EVENTS:
        width = max(1, round(min(clump_of(scores[others]), MOST_SHARE * len(steps) / 4)))
        smooth = np.convolve(np.where(np.isin(steps, others), scores, 0), np.ones(width), "same")
        peak, calm = smooth.argmax(), np.flatnonzero(smooth <= np.quantile(smooth[others], CALM))
        event = slice(calm[calm < peak].max(initial=0), calm[calm > peak].min(initial=len(steps)))
        if len(steps) - len(others) + len(steps[event]) > MOST_SHARE * len(steps):
            break
        scores, others = scores_without([*events, event])
        middle, top = np.quantile(scores[others], [0.5, 1 - rate])
        cut = middle + (top - middle) * stretch_of(scores[others], rate)
        if (scores[event] > GROSS * cut).sum() <= max(1, rate * len(steps) / 2):
            break
        events.append(event)
    return events
