from dataclasses import replace

import numpy as np
import pytest

import rangead
from rangead.fitting.calibration import TIE, choose_threshold


@pytest.fixture(scope="module")
def detector():
    return rangead.RangeAD(random_state=0).fit(np.random.default_rng(0).normal(size=(2000, 4)))


def alarm_for(detector, scores, method="auto", **options):
    fitted = detector.fitted
    threshold = choose_threshold(scores, fitted.settings, TIE * (method == "auto"), 0)
    recalibrated = replace(fitted, detector=replace(fitted.detector, threshold=threshold))
    return rangead.DriftAlarm(rangead.RangeAD.of(recalibrated), **options)


def report_of(scores):
    zeros = np.zeros((len(scores), 2), np.float32)
    return rangead.Report(scores.astype(np.float32), 0, zeros[:, 0] > 0, 0, 0, zeros)


@pytest.mark.parametrize(("calibration", "chance", "tied"), [(200, 0.01, False), (2000, 0.01, False), (200, 0.2, True)])
def test_false_alarms_are_no_more_frequent_than_stated(detector, calibration, chance, tied):
    random, alarms = np.random.default_rng(calibration), 0
    for _ in range(1000):
        scores = random.poisson(0.4, calibration + 10_000) * 7.0 if tied else random.gamma(2, size=calibration + 10_000)
        alarms += alarm_for(detector, scores[:calibration], chance=chance).update(report_of(scores[calibration:]))
    assert alarms <= 1000 * chance


def test_quiet_for_a_million_inputs_then_quick(detector):
    random = np.random.default_rng(1)
    alarm = alarm_for(detector, random.poisson(5, 200), "paper")
    assert not alarm.update(report_of(random.poisson(5, 1_000_000)))
    assert alarm.drift is None and "No drift in 1,000,000" in str(alarm)
    assert alarm.update(report_of(random.poisson(7.5, 100)))
    assert abs(alarm.drift.since - 1_000_000) < 30
    assert 0.65 < alarm.drift.percentile < 0.85


def test_a_change_that_flags_few_inputs_is_found_with_its_layers(detector):
    random, alarm = np.random.default_rng(2), rangead.DriftAlarm(detector)
    assert not alarm.update(detector.report(random.normal(size=(3000, 4))))
    assert alarm.update(detector.report(random.normal(0, 1.15, size=(1500, 4))))
    drift = alarm.drift
    assert drift.flagged < 0.1 and abs(drift.since - 3000) < 300
    assert set(drift.layers) == {"columns", "kinks"} and all(after > before for before, after in drift.layers.values())


def test_saving_and_batching_change_nothing(detector, tmp_path):
    report = detector.report(np.random.default_rng(3).normal(size=(600, 4)) * np.repeat([1, 2], 300)[:, None])
    whole, resumed = rangead.DriftAlarm(detector), rangead.DriftAlarm(detector)
    whole.update(report)
    resumed.update(report[:290])
    resumed.save(tmp_path / "alarm")
    resumed = rangead.load(tmp_path / "alarm")
    for row in range(290, 600):
        resumed.update(report[row])
    assert resumed.drift == whole.drift is not None


def test_an_alarm_refers_to_the_scores_of_its_own_guard_and_no_other_turns():
    """In one column, the guards of different turns put their groups in different places."""
    alarms = 0
    for seed in range(20):
        random = np.random.default_rng(seed)
        guard = rangead.RangeAD(random_state=seed, max_neurons=20).fit(random.normal(size=(600, 1)))
        assert len(guard.detector.threshold.untied) == 120
        alarms += rangead.DriftAlarm(guard).update(guard.report(random.normal(size=(20_000, 1))))
    assert alarms <= 1
