"""Ranges for a causal language model's tokens, and thresholds for tokens and sequences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from rangead.core.batching import first_and_all
from rangead.core.detector import Detector
from rangead.core.fitting import fit_detector, new_state
from rangead.core.sequences import Lengths, learn_lengths
from rangead.core.settings import Settings
from rangead.core.taps import Skipped, left_out
from rangead.core.threshold import Threshold, choose_threshold
from rangead.torch.batches import Batch, read_batches
from rangead.torch.discovery import Layers, default_taps, discover
from rangead.torch.frames import Wiring
from rangead.torch.plan import Plan, TorchTap, check_model, leading_weight, precision
from rangead.torch.token_frames import by_keyword, read_tokens, real_tokens

HELD_OUT_SHARE, MAX_HELD_OUT = 0.3, 4000
MAX_TOKEN_SCORES = 20_000
# Early layers know little but the token itself, and late ones are busy with the next.
DEPTHS = (0.35, 0.55, 0.75)


@dataclass(frozen=True)
class SavedTokens:
    plan: Plan
    detector: Detector  # with the threshold for single tokens
    lengths: Lengths
    threshold: Threshold


@torch.no_grad()
def learn_tokens(
    model: nn.Module, data: Any, layers: Layers, calibration: Any, settings: Settings
) -> SavedTokens:
    check_model(model)
    first, batches = first_and_all(read_batches(model, data, "Fitting"))
    plan = _plan(model, first, layers, settings)
    wiring, state = Wiring(model, plan, means=False, masks=False), new_state(plan.taps, settings)
    held_out: list[Batch] = []
    if calibration is None:
        batches = _setting_aside(batches, held_out, settings.seed)
    try:
        _check_causal(model, wiring, first)
        for batch in batches:
            state.add(read_tokens(model, wiring, batch)[1])
        detector = fit_detector(state, plan.taps, settings, hold_out=False)
        rest = held_out if calibration is None else read_batches(model, calibration, "Calibrating")
        return calibrate_tokens(model, wiring, plan, detector, rest)
    finally:
        wiring.hooks.remove()


def _plan(model: nn.Module, batch: Batch, layers: Layers, settings: Settings) -> Plan:
    # The head is as wide as the vocabulary, and generate() runs it on the last token only.
    head = getattr(model, "get_output_embeddings", lambda: None)()
    probe = Batch((), by_keyword(model, batch))
    plan, _ = discover(model, probe, layers, settings, _token_taps, without=head)
    if set(plan.calls) != {1} or not all(tap.pooled for tap in plan.taps):
        raise ValueError(
            "Token scores need layers that run once and see every token. Name such layers in layers=."
        )
    return replace(plan, taps=tuple(replace(tap, pooled=False) for tap in plan.taps))


def _token_taps(taps: list[TorchTap], by_input: bool) -> tuple[list[TorchTap], list[Skipped]]:
    """The widest layers are the feed-forward ones. The paper's method watches their neurons,
    and the default the residual stream that they read."""
    inputs = [tap for tap in taps if tap.at_input]
    if len(inputs) < 2:
        taps, skipped = default_taps(taps, by_input)
        widest = max((tap.channels for tap in taps), default=0)
        return [tap for tap in taps if tap.channels == widest], skipped
    widest = max(tap.channels for tap in inputs[1:])
    streams = [tap for tap, following in pairwise(inputs) if following.channels == widest]
    chosen = dict.fromkeys(streams[round(depth * (len(streams) - 1))] for depth in DEPTHS)
    return [replace(tap, role="residual") for tap in chosen], left_out(inputs, chosen)


def _setting_aside(batches: Iterable[Batch], held_out: list[Batch], seed: int) -> Iterator[Batch]:
    """Yield most sequences. A random share goes to `held_out`, as ids, and is halved when it grows too large."""
    random, share, count = np.random.default_rng(seed), HELD_OUT_SHARE, 0
    for batch in batches:
        aside = random.random(len(batch)) < share
        if aside.any():
            held_out.append(batch[aside])
            count += aside.sum()
        if not aside.all():
            yield batch[~aside]
        if count > MAX_HELD_OUT:
            held_out[:] = filter(len, (own[random.random(len(own)) < 0.5] for own in held_out))
            share, count = share / 2, sum(map(len, held_out))


def _check_causal(model: nn.Module, wiring: Wiring, batch: Batch) -> None:
    inputs = by_keyword(model, batch[:1])
    ids = inputs["input_ids"][:, real_tokens(inputs)[0]][:, :8].repeat(1, 2)
    whole, start = (
        read_tokens(model, wiring, Batch((), {"input_ids": own}))[1][0] for own in (ids, ids[:, :1])
    )
    tolerance = 1e-3 if precision(leading_weight(model)).itemsize > 2 else 0.05
    if np.abs(whole - start).max() > tolerance * np.abs(whole).max():
        raise ValueError(
            "This model is not causal: its tokens see later ones. Guard it with rangead.fit."
        )


def calibrate_tokens(
    model: nn.Module, wiring: Wiring, plan: Plan, detector: Detector, batches: Iterable[Batch]
) -> SavedTokens:
    """A third of the sequences give the length statistics, and the others the thresholds."""
    sequences = []
    with torch.no_grad():
        for batch in batches:
            _, features, kept = read_tokens(model, wiring, batch)
            scores = np.where(
                np.isfinite(features.sum(axis=1)),
                detector.judge(features, torch.get_num_threads).score,
                np.nan,
            )
            sequences += [
                own
                for own in np.split(scores, kept.sum(axis=1).cumsum()[:-1])
                if len(own) and np.isfinite(own).all()
            ]
    if len(sequences) < 6:
        raise ValueError(
            f"The thresholds need at least 6 held-out sequences, so about 30 normal ones; got {len(sequences)}."
        )
    settings, random = detector.settings, np.random.default_rng(detector.settings.seed)
    sequences = [sequences[index] for index in random.permutation(len(sequences))]
    lengths, rest = (
        learn_lengths(sequences[: len(sequences) // 3]),
        sequences[len(sequences) // 3 :],
    )
    scores = lengths.standardise(
        np.array([own.mean(dtype=np.float64) for own in rest]), np.array([len(own) for own in rest])
    )
    threshold = choose_threshold(scores, replace(settings, method="auto"), 0)
    tokens = random.permutation(np.concatenate(rest))[:MAX_TOKEN_SCORES]
    return SavedTokens(plan, detector.calibrated(tokens, settings), lengths, threshold)
