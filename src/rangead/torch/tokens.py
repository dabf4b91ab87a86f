"""A guard for a causal language model: a score for each token, and one for the sequence."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rangead.core import archive
from rangead.core.detector import Detector
from rangead.core.explanation import Explanation, explain_features
from rangead.core.files import PathLike
from rangead.core.guard import Closing, describe
from rangead.core.result import Report
from rangead.core.sequences import TokenReport, sequence_report
from rangead.core.settings import Settings
from rangead.torch.attachment import Attachment
from rangead.torch.batches import Batch, read_batches
from rangead.torch.discovery import Layers
from rangead.torch.token_fitting import SavedTokens, calibrate_tokens, learn_tokens
from rangead.torch.token_frames import TokenFrame, by_keyword, read_tokens, real_tokens

MAX_NEURONS = 4096
# Options of generate() under which a forward pass is not one step of the returned text.
UNSUPPORTED = {
    "num_beams": 1,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
}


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

    def calibrate(
        self, data: Any, *, false_alarm_rate: float | None = None, confidence: float | None = None
    ) -> Self:
        """New thresholds and length statistics from other normal sequences."""
        saved, batches = self._saved, read_batches(self._attachment.ready(), data, "Calibrating")
        settings = saved.detector.settings.with_threshold(false_alarm_rate, confidence)
        detector = replace(saved.detector, settings=settings)
        self._saved = calibrate_tokens(self.model, self.wiring, saved.plan, detector, batches)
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
    return TokenMonitor(model, learn_tokens(model, normal_data, layers, calibration, settings))


def load_tokens(path: PathLike, model: nn.Module) -> TokenMonitor:
    saved = archive.read(path, SavedTokens)
    saved.plan.check_weights(model, path)
    return TokenMonitor(model, saved)
