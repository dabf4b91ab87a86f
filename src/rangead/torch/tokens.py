"""A guard for a causal language model: a score for each token, and one for the sequence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rangead.core import archive
from rangead.core.detector import Detector
from rangead.core.explanation import Explanation, explain_features
from rangead.core.files import PathLike
from rangead.core.fitting import fit_detector, new_state
from rangead.core.guard import Closing, describe
from rangead.core.result import Report
from rangead.core.sequences import Lengths, TokenReport, learn_lengths, sequence_report
from rangead.core.settings import Settings
from rangead.core.taps import prune
from rangead.core.threshold import Threshold, choose_threshold
from rangead.torch.attachment import Attachment
from rangead.torch.batches import Batch, read_batches
from rangead.torch.discovery import Layers, discover
from rangead.torch.frames import Wiring
from rangead.torch.plan import Plan, check_model
from rangead.torch.token_frames import TokenFrame, by_keyword, read_tokens, real_tokens

MAX_NEURONS = 4096
HELD_OUT_SHARE, MAX_HELD_OUT = 0.3, 4000
MAX_TOKEN_SCORES = 20_000
# Options of generate() under which a forward pass is not one step of the returned text.
UNSUPPORTED = {
    "num_beams": 1,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
}


@dataclass(frozen=True)
class SavedTokens:
    plan: Plan
    detector: Detector  # with the threshold for single tokens
    lengths: Lengths
    threshold: Threshold


class TokenMonitor(Closing):
    """What `rangead.fit_tokens` returns. Call it as you would the model, or call its `generate`."""

    def __init__(self, model: nn.Module, saved: SavedTokens) -> None:
        self.model, self._saved = model, saved
        self._attachment = Attachment(model, saved.plan, means=False, masks=False)
        self.wiring = self._attachment.wiring

    @property
    def detector(self) -> Detector:
        """The ranges, with the threshold for sequences."""
        return replace(self._saved.detector, threshold=self._saved.threshold)

    @property
    def false_alarm_rate(self) -> float:
        return self._saved.threshold.false_alarm_rate

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, TokenReport]:
        output, features, kept = read_tokens(
            self._attachment.ready(), self.wiring, Batch(args, kwargs)
        )
        return output, self._report(features, kept)

    def generate(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> tuple[Any, TokenReport]:
        """`model.generate`, and a report on the prompts together with what was generated."""
        model: Any = self._attachment.ready()

        def option(name: str) -> Any:
            configs = (options.get("generation_config"), model.generation_config)
            found = (options.get(name), *(getattr(config, name, None) for config in configs))
            return next((own for own in found if own is not None), None)

        for name, harmless in UNSUPPORTED.items():
            if option(name) not in (None, harmless):
                raise ValueError(
                    f"Token scores do not support {name}. Generate first, then score the result with monitor(...)."
                )
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        prompt = real_tokens(
            by_keyword(model, Batch((), options | {"input_ids": input_ids, "attention_mask": mask}))
        )
        prompt = prompt.repeat(option("num_return_sequences") or 1, axis=0)
        frame = TokenFrame(self.wiring, len(prompt))
        output = self.wiring.hooks.run(
            frame, model.generate, (input_ids,), options | {"attention_mask": mask}
        )
        new = getattr(output, "sequences", output)[:, prompt.shape[1] :].cpu().numpy()
        ends = option("eos_token_id")
        ended = np.isin(new, [] if ends is None else ends)
        kept = np.hstack([prompt, ended.cumsum(axis=1) - ended == 0])
        kept[:, -1] = False
        return output, self._report(frame.features(kept[:, :-1]), kept)

    def score(self, data: Any) -> Report:
        """One Report of the sequences in any batches."""
        with torch.no_grad():
            reports = [
                self(*own.args, **own.kwargs)[1]
                for own in read_batches(self.model, data, "Scoring")
            ]
        return Report.join(reports, len(self.wiring.taps)).map(torch.from_numpy)

    def explain(self, *args: Any, **kwargs: Any) -> list[Explanation]:
        """For each sequence, its tokens' scores above its lowest, and its highest token's layers and neurons."""
        with torch.no_grad():
            _, features, kept = read_tokens(
                self._attachment.ready(), self.wiring, Batch(args, kwargs)
            )
        report, explanations = self._report(features, kept).numpy(), []
        for row, own in enumerate(np.split(features, kept.sum(axis=1).cumsum()[:-1])):
            scores = report.token_score[row]
            verdict = (
                float(report.score[row]),
                float(report.p_value[row]),
                bool(report.is_anomaly[row]),
            )
            explanation = Explanation(
                *verdict,
                {},
                [],
                tokens=np.nan_to_num(scores - scores[kept[row]].min(initial=np.inf)),
            )
            if len(own):
                (peak,) = explain_features(self._saved.detector, own[[scores[kept[row]].argmax()]])
                explanation.layers, explanation.neurons = peak.layers, peak.neurons
            explanations.append(explanation)
        return explanations

    def calibrate(self, data: Any) -> Self:
        """New thresholds and length statistics from other normal sequences."""
        saved, batches = self._saved, read_batches(self._attachment.ready(), data, "Calibrating")
        self._saved = _calibrated(self.model, self.wiring, saved.plan, saved.detector, batches)
        return self

    def save(self, path: PathLike) -> None:
        archive.write(path, "tokens", self._saved)

    def close(self) -> None:
        self._attachment.close()

    def __repr__(self) -> str:
        return describe(
            f"Token monitor of {type(self.model).__name__}", self.detector, self._saved.plan.skipped
        )

    def _report(self, features: np.ndarray, kept: np.ndarray) -> TokenReport:
        saved, sound = self._saved, np.isfinite(features.sum(axis=1))
        tokens = saved.detector.judge(features, torch.get_num_threads)
        return sequence_report(tokens, sound, kept, saved.lengths, saved.threshold).map(
            torch.from_numpy
        )


def fit_tokens(
    model: nn.Module,
    normal_data: Any,
    *,
    layers: Layers = None,
    calibration: Any = None,
    **options: Any,
) -> TokenMonitor:
    """Guard a causal language model token by token.

    `normal_data` yields batches with `input_ids` and perhaps `attention_mask`. The options are
    those of `rangead.fit`; `max_neurons` is 4,096 by default. Whole sequences are held out.
    """
    settings = Settings(**{"max_neurons": MAX_NEURONS} | options)  # type: ignore[arg-type]
    if settings.neuron_fraction is not None:
        raise ValueError("neuron_fraction is no threshold for sequences. Use false_alarm_rate.")
    check_model(model)
    batches = read_batches(model, normal_data, "Fitting")
    first = next(batches, None)
    if first is None:
        raise ValueError("Cannot fit on this normal data: it has no rows.")
    # The head is as wide as the vocabulary, and generate() runs it on the last token only.
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    probe = Batch((), by_keyword(model, first))
    plan, _ = discover(model, probe, layers, replace(settings, max_neurons=None), without=head)
    if set(plan.calls) != {1} or not all(tap.pooled for tap in plan.taps):
        raise ValueError(
            "Token scores need layers that run once and see every token. Name such layers in layers=."
        )
    # The feed-forward neurons, the widest, tell foreign tokens apart far better than attention does.
    widest = max(tap.channels for tap in plan.taps) if layers is None else 0
    taps = prune(
        [replace(tap, pooled=False) for tap in plan.taps if tap.channels >= widest],
        settings.max_neurons,
    )
    plan = replace(plan, taps=tuple(taps), calls=(1,) * len(taps))
    wiring, state = Wiring(model, plan, means=False, masks=False), new_state(plan.taps, settings)
    held_out: list[Batch] = []
    try:
        with torch.no_grad():
            _check_causal(model, wiring, first)
            every = chain([first], batches)
            for batch in (
                every if calibration is not None else _setting_aside(every, held_out, settings.seed)
            ):
                state.add(read_tokens(model, wiring, batch)[1])
        detector = fit_detector(state, plan.taps, settings, hold_out=False)
        rest = held_out if calibration is None else read_batches(model, calibration, "Calibrating")
        return TokenMonitor(model, _calibrated(model, wiring, plan, detector, rest))
    finally:
        wiring.hooks.remove()


def load_tokens(path: PathLike, model: nn.Module) -> TokenMonitor:
    saved = archive.read(path, SavedTokens)
    saved.plan.check_weights(model, path)
    return TokenMonitor(model, saved)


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
    if (
        np.abs(whole - start).max()
        > (
            1e-3
            if next(model.parameters()).itemsize > 2
            and not torch.is_autocast_enabled(ids.device.type)
            else 0.05
        )
        * np.abs(whole).max()
    ):
        raise ValueError(
            "This model is not causal: its tokens see later ones. Guard it with rangead.fit."
        )


def _calibrated(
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
