"""The paper's method, against its definition."""

import numpy as np
import pytest
import torch
from models import cnn, mlp

import rangead


def hidden(model, x):
    with torch.no_grad():
        return torch.cat([model[:1](x), model[:3](x)], dim=1).numpy()


def widened(values, tail, factor):
    low, high = np.quantile(values, [tail, 1 - tail], axis=0)
    return low - factor * (high - low), high + factor * (high - low)


@pytest.mark.parametrize(
    ("options", "tail", "factor"),
    [
        ({}, 0.01, 0),
        ({"quantile": 0.1}, 0.1, 0),
        ({"quantile": 0}, 0, 0),
        ({"borders": "iqr", "factor": 0.5}, 0.25, 0.5),
        ({"borders": "extrema", "factor": 0.2}, 0, 0.2),
    ],
)
def test_score_is_equation_one(options, tail, factor):
    model, normal, new = mlp(), torch.randn(700, 8), 2 * torch.randn(40, 8)
    monitor = rangead.fit(model, normal, method="paper", calibration=torch.randn(99, 8), **options)
    low, high = widened(hidden(model, normal), tail, factor)
    np.testing.assert_allclose(np.hstack(list(monitor.ranges.values())), [low, high], atol=1e-4)
    low, high = np.hstack(list(monitor.ranges.values()))
    expected = ((hidden(model, new) < low) | (hidden(model, new) > high)).sum(axis=1)
    _, report = monitor(new)
    assert report.score.tolist() == report.count.tolist() == expected.tolist()
    assert report.count.dtype == torch.int64
    np.testing.assert_allclose(report.fraction, expected / 64)


def test_positions_are_pooled_by_maximum():
    model, normal = cnn(), torch.randn(200, 3, 5, 7)
    monitor = rangead.fit(model, normal, method="paper", layers="0", quantile=0, calibration=normal)
    peaks = model[0](normal).detach().amax(dim=(2, 3))
    np.testing.assert_allclose(monitor.ranges["0"], [peaks.amin(0), peaks.amax(0)], atol=1e-4)


def test_threshold_by_fraction_of_neurons():
    monitor = rangead.fit(mlp(), torch.randn(500, 8), method="paper", neuron_fraction=0.25)
    report = monitor.score(2 * torch.randn(500, 8))
    assert (report.count == 16).any()
    assert report.is_anomaly.tolist() == (report.count > 16).tolist()


def test_threshold_by_expected_share():
    monitor = rangead.fit(mlp(), torch.randn(500, 8))
    traffic = torch.cat([torch.randn(900, 8), 8 * torch.randn(100, 8)])
    before = monitor.score(traffic)
    after = monitor.calibrate(traffic, contamination=0.1).score(traffic)
    assert after.is_anomaly.sum() == 100
    assert torch.equal(before.p_value, after.p_value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be one of"),
        ({"quantile": 0.5}, "quantile must be"),
        ({"false_alarm_rate": 5}, "false_alarm_rate must be"),
        ({"false_alarm_rate": float("nan")}, "false_alarm_rate must be"),
        ({"factor": 1}, "factor widens"),
        ({"neuron_fraction": 0.1}, 'method="paper"'),
        ({"contamination": 0.1, "false_alarm_rate": 0.1}, "one threshold"),
        ({"max_neurons": 0}, "max_neurons"),
        ({"layers": "nope"}, "No layer matches 'nope'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        rangead.fit(mlp(), torch.randn(100, 8), **options)
