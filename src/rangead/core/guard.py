"""What every kind of guard does in the same way, whatever it watches."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from rangead.core.detector import Detector
from rangead.core.result import Report
from rangead.core.taps import Skipped


class Closing:
    """Makes a monitor a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Guard:
    """A detector with a way to get features out of data."""

    detector: Detector

    @property
    def false_alarm_rate(self) -> float:
        """The share of normal inputs that the threshold flags. Ties can put it under the rate asked."""
        return self.detector.threshold.false_alarm_rate

    @property
    def threshold(self) -> float:
        """A higher score is an anomaly."""
        return self.detector.threshold.cut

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
        return {
            name: own.copy()
            for name, own in zip(self.layers, self.detector.tap_borders, strict=True)
        }

    def calibrate(
        self,
        data: Any,
        *,
        false_alarm_rate: float | None = None,
        confidence: float | None = None,
        neuron_fraction: float | None = None,
        contamination: float | None = None,
    ) -> Self:
        """Set a new threshold from normal data that `fit` has not seen. The ranges stay.

        With no option, the threshold is of the kind that was asked for before. With
        `contamination`, `data` is a sample of real traffic with that share of anomalies.
        """
        settings = self.detector.settings.with_threshold(
            false_alarm_rate, confidence, neuron_fraction, contamination
        )
        scores = np.concatenate([np.empty(0, np.float32), *self._calibration_scores(data)])
        if not len(scores):
            raise ValueError("The calibration data has no rows with finite activations.")
        recalibrate = (
            self.detector.with_share_flagged if contamination else self.detector.calibrated
        )
        self._adopt(recalibrate(scores, settings))
        return self

    def _calibration_scores(self, data: Any) -> Iterator[np.ndarray]:
        for features in self._features(data, "Calibrating"):
            yield self._judge(features).score[np.isfinite(features).all(axis=1)]

    def _features(self, data: Any, action: str) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def _judge(self, features: np.ndarray) -> Report:
        return self.detector.judge(features)

    def _adopt(self, detector: Detector) -> None:
        self.detector = detector

    def _report_for(self, data: Any) -> Report:
        reports = [self._judge(features) for features in self._features(data, "Scoring")]
        return Report.join(reports, len(self.detector.taps))


def describe(title: str, detector: Detector, skipped: Sequence[Skipped]) -> str:
    """What is watched, what was skipped and why."""
    threshold, width = detector.threshold, max(len(tap.name) for tap in detector.taps)
    lines = [
        f'{title}: method="{detector.settings.method}", {detector.layout.neurons:,} neurons, '
        f"ranges from {detector.rows:,} rows",
        f"Alarm above {threshold.cut:.4g}: false-alarm rate {threshold.false_alarm_rate:.2%}, "
        f"from {len(threshold.reference):,} held-out rows",
        "Watched:",
    ]
    for tap in detector.taps:
        lines.append(
            f"  {tap.name:{width}} {tap.width:>6,} neurons" + tap.pooled * ", pooled over positions"
        )
    for reason in dict.fromkeys(item.reason for item in skipped):
        names = [item.name for item in skipped if item.reason == reason]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        lines += [f"Skipped ({reason}):", f"  {', '.join(names[:8])}{more}"]
    return "\n".join(lines)
