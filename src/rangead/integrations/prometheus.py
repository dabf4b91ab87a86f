"""Reports as Prometheus metrics."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from rangead.detector import Report
from rangead.drift import DriftAlarm
from rangead.guard import Guard
from rangead.support.extras import require

require("prometheus", "prometheus_client")
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric  # noqa: E402


class Collector:
    """Register it with a registry, and pass each Report to `observe`.

    Args:
        monitor: A fitted guard.
        drift: An alarm to update with the same reports, and to expose.
        namespace: The metrics' prefix; give each guard in a process its own.
    """

    def __init__(self, monitor: Guard[Any], drift: DriftAlarm | None = None, namespace: str = "rangead") -> None:
        self._monitor, self._drift, self._namespace = monitor, drift, namespace
        self._layers = monitor.layers
        threshold = monitor.detector.threshold
        # Scores have no natural unit, so the buckets follow the calibration scores.
        self._ceiling = (monitor.detector.lengths or monitor.detector).ceiling
        usual = np.quantile(np.minimum(threshold.reference, threshold.cut), [0.1, 0.25, 0.5, 0.75, 0.9, 0.95])
        beyond = threshold.cut + max(threshold.cut - usual[2], 1) * np.array([0, 0.5, 1, 2, 4])
        self._edges = np.unique([float(f"{edge:.4g}") for edge in (*usual, *beyond)])
        self._buckets = np.zeros(len(self._edges) + 1, np.int64)
        self._outside = np.zeros(len(self._layers))
        self._flagged, self._score_sum = 0, 0.0
        self._lock = threading.Lock()

    def observe(self, report: Report[Any]) -> None:
        report = report.numpy()
        with self._lock:
            self._outside += report.layer_fraction.sum(axis=0, dtype=np.float64)
            self._buckets += np.bincount(np.searchsorted(self._edges, report.score), minlength=len(self._buckets))
            self._flagged += int(report.is_anomaly.sum())
            # An input that could not be checked has a score that says only that.
            self._score_sum += float(report.score.sum(dtype=np.float64, where=report.score < self._ceiling))
            if self._drift:
                self._drift.update(report)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse two collectors with one namespace."""
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            return iter(list(self._metrics()))

    def _metrics(self) -> Iterator[Metric]:
        name, counts = self._namespace, self._buckets.cumsum().tolist()
        yield CounterMetricFamily(f"{name}_inputs", "Inputs seen.", counts[-1])
        yield CounterMetricFamily(f"{name}_flagged", "Inputs flagged as anomalous.", self._flagged)
        buckets = list(zip([*map(str, self._edges), "+Inf"], counts, strict=True))
        yield HistogramMetricFamily(f"{name}_score", "Anomaly scores.", buckets, self._score_sum)
        yield GaugeMetricFamily(f"{name}_threshold", "A higher score is flagged.", self._monitor.threshold)
        outside = CounterMetricFamily(
            f"{name}_outside_share", "Sum over inputs of a layer's share of neurons outside.", labels=["layer"]
        )
        for layer, total in zip(self._layers, self._outside, strict=True):
            outside.add_metric([layer], total)
        yield outside
        if self._drift:
            yield GaugeMetricFamily(f"{name}_drift", "1 once the stream has drifted.", self._drift.drifted)
            yield GaugeMetricFamily(
                f"{name}_drift_evidence", "Drift is raised when this reaches 1 / chance.", self._drift.evidence
            )
