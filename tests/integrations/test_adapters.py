import numpy as np
import pytest
import torch
from models import mlp
from prometheus_client import CollectorRegistry
from pytorch_ood.api import Detector, RequiresFittingException
from sklearn.base import clone

import rangead
from rangead.integrations import prometheus, pyod, pytorch_ood


def test_pyod_signs():
    rows = np.random.default_rng(0).normal(size=(500, 4))
    detector = clone(pyod.RangeADDetector(contamination=0.1, random_state=0)).fit(rows)
    new = [[0, 0, 0, 0], [9, 9, 9, 9]]
    assert detector.labels_.sum() == 50
    assert detector.predict(new).tolist() == [0, 1]
    assert detector.predict_proba(np.array(new))[:, 1].argmax() == 1


def test_pytorch_ood_signs_and_labelled_outliers():
    detector = pytorch_ood.RangeADDetector(mlp())
    with pytest.raises(RequiresFittingException):
        detector(torch.randn(2, 8))
    normal, odd = torch.randn(300, 8), torch.randn(100, 8) + 9
    detector.fit([(normal, torch.zeros(300)), (odd, -torch.ones(100))])
    assert isinstance(detector, Detector) and detector(odd).min() > detector(normal).max()


def test_prometheus():
    monitor, registry = rangead.fit(mlp(), torch.randn(500, 8)), CollectorRegistry()
    collector = prometheus.Collector(monitor, rangead.DriftAlarm(monitor))
    registry.register(collector)
    report = monitor(torch.cat([torch.zeros(10, 8), torch.randn(40, 8) + 50]))[1]
    collector.observe(report)
    value = registry.get_sample_value
    assert (value("rangead_inputs_total"), value("rangead_flagged_total"), value("rangead_drift")) == (50, 40, 1)
    assert value("rangead_score_bucket", {"le": str(float(f"{monitor.threshold:.4g}"))}) == 10
    assert value("rangead_outside_share_total", {"layer": "0 (input)"}) == 40


def test_the_top_score_stays_out_of_statistics():
    rows = np.random.default_rng(0).normal(size=(500, 4))
    rows[3, 2] = np.inf
    with pytest.warns(UserWarning, match="Left out 1 rows"):
        detector = pyod.RangeADDetector(contamination=0.05, random_state=0).fit(rows)
    assert detector.labels_[3] == 1
    assert all(detector.predict_proba(np.full((1, 4), 6), method)[0, 1] > 0.9 for method in ("linear", "unify"))
    collector, registry = prometheus.Collector(detector.estimator_), CollectorRegistry()
    registry.register(collector)
    collector.observe(detector.estimator_.report(rows[:5]))
    assert registry.get_sample_value("rangead_score_sum") < 100


def test_two_collectors_need_two_namespaces():
    monitor, registry = rangead.fit(mlp(), torch.randn(100, 8)), CollectorRegistry()
    for namespace in ("first", "second"):
        registry.register(prometheus.Collector(monitor, namespace=namespace))
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(prometheus.Collector(monitor, namespace="first"))
