"""A guard is a Source and a Detector. What every guard does is written here, once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self, Unpack

import numpy as np

from rangead.detector import Detector, Features, Report
from rangead.evaluation import Evaluation, evaluate
from rangead.explanations import Explanation, Reason, blame
from rangead.fitting import (
    Fitted,
    Settings,
    ThresholdOptions,
    calibrated,
    fit_more,
    measure,
    with_rate,
    with_share_flagged,
)
from rangead.format import archive
from rangead.source import Source
from rangead.support.atomic import PathLike


class NotFittedError(ValueError, AttributeError):
    """The guard is used before its `fit`."""


class Guard[Array]:
    """The base of every monitor, and of `ImageGuard`, `RangeAD` and `SeriesDetector`."""

    _not_fitted: ClassVar[type[Exception]] = NotFittedError
    _fitted: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise self._not_fitted(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._fitted

    @property
    def source(self) -> Source[Any]:
        return self.fitted.source

    @property
    def detector(self) -> Detector:
        return self.fitted.detector

    @property
    def false_alarm_rate_(self) -> float:
        """The share of normal inputs that the threshold flags. Ties can put it under the rate asked."""
        return self.detector.threshold.false_alarm_rate

    # In `RangeAD`, scikit-learn needs this name for the option.
    false_alarm_rate = false_alarm_rate_

    @property
    def threshold(self) -> float:
        """A higher score is an anomaly."""
        return self.detector.threshold.cut

    @property
    def position_threshold(self) -> float:
        """With `localize=True`, a position with a higher score is marked."""
        if not (localizer := self.detector.localizer):
            raise AttributeError("This guard has no maps. Fit it with localize=True.")
        return localizer.detector.threshold.cut

    @property
    def layers(self) -> list[str]:
        """The watched layers, in the order of `Report.layer_fraction`."""
        return [tap.name for tap in self.detector.taps]

    @property
    def neurons(self) -> int:
        return self.detector.layout.neurons

    @property
    def ranges(self) -> dict[str, np.ndarray]:
        """For each watched layer, a `[2, neurons]` array of lower and upper borders."""
        spans = zip(self.layers, self.detector.layout.peaks, strict=True)
        return {name: self.detector.borders[:, span].copy() for name, span in spans}

    def report(self, data: Any) -> Report[Array]:
        """One Report for all of `data`, in any form that `fit` takes. Higher is more anomalous."""
        fitted = self.fitted
        source, judge, reports = fitted.source, fitted.detector.judge, []
        for batch in self.batches(data, "Scoring"):
            for piece in source.pieces(batch):
                reports.append(judge(source.features(piece), source.threads))
        if len(reports) == 1 and not source.has_positions:
            return self._as_arrays(reports[0])
        return self._as_arrays(Report.join(reports, len(source.taps)))

    def explain(self, data: Any) -> list[Explanation]:
        """For each input, the columns or parts of it, the layers and the neurons that drove its score."""
        batches = self.batches(data, "Explaining")
        return [found for batch in batches for found in self.explain_batch(batch)]

    def evaluate(self, normal: Any, anomalies: Any = None) -> Evaluation:
        """Measure the false alarms on `normal` data that `fit` has not seen, and what the alarm catches.

        It makes faults that suit the input from up to 200 of the normal ones, and tries any real `anomalies`.
        """
        real = None if anomalies is None else self.batches(anomalies, "Scoring anomalies")
        return evaluate(self.fitted, self.batches(normal, "Evaluating"), real)

    def partial_fit(self, data: Any) -> Self:
        """Take these inputs as normal too, such as alarms that an operator has cleared.

        The earlier data is not needed. The false-alarm rate then holds for it and these inputs together.
        """
        self._adopt(fit_more(self.fitted, self.batches(data, "Adding")))
        return self

    def calibrate(self, data: Any = None, **threshold: Unpack[ThresholdOptions]) -> Self:
        """Set a new threshold from normal data that `fit` has not seen. The ranges stay.

        With no option, the threshold is of the kind that was asked for before. With
        `contamination`, `data` is a sample of real traffic with that share of anomalies.
        Without `data`, the calibration scores that the guard holds give another `false_alarm_rate`.
        """
        source, settings = self.source, self.fitted.settings.with_threshold(threshold)
        features = () if data is None else self.features(data, "Calibrating")
        if data is None:
            if {name for name, value in threshold.items() if value is not None} != {"false_alarm_rate"}:
                raise ValueError("Without data, calibrate takes a false_alarm_rate and nothing else.")
            detector = with_rate(self.detector, settings)
        elif share := threshold.get("contamination"):
            detector = with_share_flagged(self.detector, source, features, share)
        else:
            detector = calibrated(self.detector, source, measure(self.detector, source, features), settings)
        self._adopt(replace(self.fitted, detector=detector, settings=settings))
        return self

    def save(self, path: PathLike) -> None:
        """Write the guard, but no model of yours, to one safetensors file for `rangead.load`."""
        source, *rest = vars(self.fitted).values()
        archive.write(path, source.kind, [source.saved, *rest])

    def summary(self) -> str:
        """What is watched, what is left out and why, and the threshold."""
        return summarise(self.detector, self.fitted.settings, *self.source.describe())

    def batches(self, data: Any, action: str) -> Iterable[Any]:
        """`data` as batches of this guard's source."""
        return self.source.batches(data, action)

    def features(self, data: Any, action: str) -> Iterator[Features]:
        source, batches = self.source, self.batches(data, action)
        return (source.features(piece) for batch in batches for piece in source.pieces(source.varied(batch)))

    def explain_batch(self, batch: Any) -> list[Explanation]:
        if not len(batch):
            return []
        pieces = self.source.pieces(batch)
        explanations = [found for piece in pieces for found in self.source.explain(piece, self.detector)]
        for explanation, reasons in zip(explanations, self.reasons(batch), strict=True):
            explanation.columns = reasons
        return explanations

    def reasons(self, batch: Any) -> list[list[Reason]]:
        """For each input of a batch, the columns that drove its score, if it has columns."""
        usual = self.fitted.usual
        if usual is None or not (blamed := self.blamed(batch)).size:
            return [[] for _ in range(len(batch))]
        return self.source.reasons(batch, blamed, usual)

    def blamed(self, batch: Any) -> np.ndarray:
        """The numbers of those columns, as `blame` gives them."""
        source, usual = self.source, self.fitted.usual
        if usual is None or (columns := source.column_values(batch)) is None:
            return np.empty((len(batch), 0), int)

        def score(trial: np.ndarray) -> np.ndarray:
            return self.detector.judge(source.column_features(batch, trial), source.threads).score

        return blame(columns, usual, score, self.threshold)

    def _adopt(self, fitted: Fitted) -> None:
        self._fitted = fitted

    def _as_arrays(self, report: Report[Any]) -> Report[Array]:
        return report


def summarise(detector: Detector, settings: Settings, title: str, details: list[str]) -> str:
    threshold, width = detector.threshold, max(len(tap.name) for tap in detector.taps)
    lines = [
        f'{title}: method="{settings.method_name}", {detector.layout.neurons:,} neurons, '
        f"ranges from {detector.rows:,} rows",
        f"Alarm above {threshold.cut:.4g}: false-alarm rate {threshold.false_alarm_rate:.2%}, "
        f"from {len(threshold.reference):,} held-out rows",
        "Watched:",
    ]
    for tap in detector.taps:
        pooling = ", pooled over positions" if tap.pooled else ""
        lines.append(f"  {tap.name:{width}} {tap.width:>6,} neurons{pooling}")
    return "\n".join(lines + details)
