"""From sampled features to a Detector that has no threshold yet."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rangead.detector import Detector, Features, Layout, Localizer, Tap
from rangead.fitting.held import Held, measure
from rangead.fitting.settings import Settings
from rangead.fitting.state import FitState
from rangead.methods import counting_detector
from rangead.source import Source
from rangead.support.notes import note

MOST_KNOWN = 2048  # rows of known anomalies; more would not move their one direction


def build(
    source: Source[Any], states: Sequence[FitState], known: np.ndarray, settings: Settings, inputs_vary: bool = False
) -> Detector:
    """From the state of the inputs' rows and, if it localizes, that of their patches."""

    def counting(taps: Sequence[Tap], state: FitState) -> Detector:
        plain, quantiles = tuple(tap.plain() for tap in taps), state.quantiles(settings.tail)
        return counting_detector(plain, state.seen, quantiles, settings.widening, source.rounding)

    rows, random, localizer = states[0].shuffled(), np.random.default_rng(settings.seed), None
    if inputs_vary and len(rows) > 1 and (rows.min(axis=0) == rows.max(axis=0)).all():
        raise ValueError(
            "Every watched neuron is constant although the inputs differ, so all scores would "
            "be equal. Check the model's weights, or choose other layers."
        )
    for state in states[1:]:
        patches = state.shuffled()
        localizer = Localizer(settings.method.weigh_patches(counting(source.patch_taps, state), patches, random))
    return settings.method.weigh(replace(counting(source.taps, states[0]), localizer=localizer), rows, known, random)


def take_turn(
    source: Source[Any], rows: Sequence[np.ndarray], known: np.ndarray, held: Iterable[Features], settings: Settings
) -> Held:
    """What a guard makes of the `held` inputs, if it learnt from these `rows` alone, and from any patches."""
    states = [FitState(part.shape[1], len(part), settings.seed) for part in rows]
    for state, part in zip(states, rows, strict=True):
        state.add(part, np.arange(len(part)))
    return measure(build(source, states, known, settings), source, held)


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
