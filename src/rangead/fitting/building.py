"""From sampled features to a Detector that has no threshold yet."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Layout
from rangead.fitting.held import Held, measure
from rangead.fitting.settings import Settings
from rangead.fitting.state import FitState
from rangead.methods import counting_detector
from rangead.source import Source
from rangead.support.notes import note

MOST_KNOWN = 2048  # rows of known anomalies; more would not move their one direction


def build(
    source: Source[Any], state: FitState, known: np.ndarray, settings: Settings, inputs_vary: bool = False
) -> Detector:
    rows, taps = state.shuffled(), tuple(tap.plain() for tap in source.taps)
    if inputs_vary and len(rows) > 1 and (rows.min(axis=0) == rows.max(axis=0)).all():
        raise ValueError(
            "Every watched neuron is constant although the inputs differ, so all scores would "
            "be equal. Check the model's weights, or choose other layers."
        )
    quantiles = state.quantiles(settings.tail)
    counting = counting_detector(taps, state.seen, quantiles, settings.widening, source.rounding)
    return settings.method.weigh(counting, rows, known, np.random.default_rng(settings.seed))


def take_turn(
    source: Source[Any], rows: np.ndarray, known: np.ndarray, held: Iterable[Features], settings: Settings
) -> Held:
    """What a guard that learnt from these `rows` alone makes of the `held` inputs."""
    state = FitState(rows.shape[1], len(rows), settings.seed)
    state.add(rows, np.arange(len(rows)))
    return measure(build(source, state, known, settings), source, held)


def known_rows(source: Source[Any], anomalies: Any, settings: Settings) -> np.ndarray:
    """A sample of the features of known anomalies."""
    sample = FitState(Layout(source.taps).size, MOST_KNOWN, settings.seed)
    if anomalies is not None:
        if not settings.method.takes_anomalies:
            raise ValueError('method="paper" counts neurons, and cannot learn from anomalies. Use the default.')
        inputs = unchecked = 0
        for part in map(source.features, source.parts(anomalies, "Reading anomalies")):
            sound = part.sound
            inputs += len(part)
            unchecked += int((~sound).sum())
            rows = part[sound].values
            sample.add(rows, sample.seen + np.arange(len(rows)))
        if unchecked:
            note(f"{unchecked:,} of the {inputs:,} anomalies are flagged outright, so they teach the guard nothing.")
        if not inputs:
            raise ValueError("anomalies has no rows. Leave it out if none are known.")
    return sample.shuffled()
