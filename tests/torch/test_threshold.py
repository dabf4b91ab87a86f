import numpy as np
import pytest
import torch
from models import mlp

import rangead


def sorted_by_class(rows):
    return torch.randn(rows, 8) + 3 * torch.arange(4).repeat_interleave(rows // 4)[:, None]


@pytest.mark.parametrize(("rows", "rate"), [(100, 0.05), pytest.param(600, 0.01, marks=pytest.mark.thorough)])
def test_false_alarm_rate_holds_over_200_fits(method, rows, rate):
    model, rates = mlp(width=64), []
    for seed in range(200):
        with rangead.fit(
            model, sorted_by_class(rows).split(50), method=method, false_alarm_rate=rate, seed=seed
        ) as monitor:
            rates.append(monitor.score(sorted_by_class(400)).is_anomaly.float().mean().item())
    assert rate / 2 <= np.mean(rates) <= rate + 3 * np.std(rates) / 200**0.5


def test_p_value_counts_ties_against_an_alarm():
    calibration, new = torch.randn(150, 8), 1.5 * torch.randn(60, 8)
    monitor = rangead.fit(mlp(), torch.randn(300, 8), method="paper", calibration=calibration, false_alarm_rate=0.1)
    reference, report = monitor.score(calibration).score, monitor.score(new)
    expected = (1 + (reference >= report.score[:, None]).sum(dim=1)) / 151
    torch.testing.assert_close(report.p_value, expected)
    assert torch.equal(report.is_anomaly, expected <= 0.1)


def test_confidence_needs_299_rows_for_one_percent():
    monitor = rangead.fit(mlp(), torch.randn(300, 8))
    with pytest.raises(ValueError, match="needs 299 calibration rows; got 298"):
        monitor.calibrate(torch.randn(298, 8), confidence=0.95)
    assert monitor.calibrate(torch.randn(299, 8), confidence=0.95).false_alarm_rate == 1 / 300
    assert 0.005 < monitor.calibrate(torch.randn(5000, 8)).false_alarm_rate < 0.009


def test_few_rows_give_the_lowest_rate_they_support():
    assert rangead.fit(mlp(), torch.randn(50, 8)).false_alarm_rate == 1 / 51
    assert rangead.fit(mlp(), torch.randn(100, 8)).false_alarm_rate == 0.01
    with pytest.raises(ValueError, match="at least 1,998 normal rows"):
        rangead.fit(mlp(), torch.randn(100, 8), false_alarm_rate=0.001)


def test_calibrate_keeps_the_ranges():
    monitor, new = rangead.fit(mlp(), torch.randn(500, 8)), torch.randn(50, 8)
    before, threshold = monitor.score(new), monitor.threshold
    monitor.calibrate(2 * torch.randn(500, 8))
    assert monitor.threshold > threshold
    assert torch.equal(monitor.score(new).score, before.score)
