import numpy as np
import polars as pl
import pytest
from samples import changed, sensors

import rangead


@pytest.fixture(scope="module")
def detector():
    return rangead.SeriesDetector("time").fit(sensors(4000))


def test_false_alarms_on_later_data():
    """The rate is a mean over histories; that of a single one is often four times as high or low."""
    rates = [
        rangead.SeriesDetector("time").fit(sensors(4000, seed)).report(sensors(8000, 10 + seed)).is_anomaly
        for seed in range(6)
    ]
    assert np.mean(rates) < 0.025


def test_a_broken_relation_and_a_stuck_sensor_are_found(detector):
    new = sensors(1000, seed=2)
    step = pl.int_range(pl.len())
    new = new.with_columns(
        flow=pl.when(step.is_between(300, 350)).then(100 - pl.col("flow")).when(step > 700).then(50).otherwise("flow")
    )
    flagged = detector.report(new).is_anomaly
    assert flagged[305:350].all() and flagged[730:].all() and flagged[:300].mean() < 0.1


def test_file_and_sample_by_sample_agree_and_nothing_looks_ahead(detector, monkeypatch):
    new = changed(sensors(600, seed=3), 40, flow=None).filter(~pl.int_range(pl.len()).is_between(200, 400))
    whole = detector.report(new).score.tolist()
    for table in (new, new.cast(pl.String)[:50]):
        detector.reset()
        assert [detector.update(row).score[0] for row in table.iter_rows(named=True)] == whole[: len(table)]
    monkeypatch.setattr("rangead.series.source.SeriesSource.batch_steps", 37)
    assert detector.report(new[:250]).score.tolist() == whole[:250]
    with pytest.raises(ValueError, match="older than the last"):
        detector.update(new.row(0, named=True))


def test_order_repeats_and_missing_readings(detector):
    new = sensors(300, seed=4)
    order = np.random.default_rng(0).permutation(300)
    with pytest.warns(UserWarning, match="not in the order"):
        assert detector.report(new[order]).score.tolist() == detector.report(new).score[order].tolist()
    with pytest.warns(UserWarning, match="1 rows repeat a timestamp"):
        detector.report(pl.concat([new, new[-1:]]))
    assert str(detector.explain(changed(new, 150, flow=None))[150].columns[0]).startswith("flow is missing")
    with pytest.raises(ValueError, match="Row 8 has 'noon' in 'time'"):
        detector.report(changed(new, 7, time="noon"))


def test_readings_that_often_go_missing_are_normal_unless_all_are():
    history = sensors().with_columns(
        pl.when(pl.int_range(pl.len()) % every > 0).then(name) for name, every in (("flow", 7), ("pressure", 1001))
    )
    with pytest.warns(UserWarning, match="Left out 2 rows"):
        detector = rangead.SeriesDetector("time").fit(history)
    flagged = detector.report(history).is_anomaly
    assert flagged[0] and flagged[7::7].mean() < 0.05


def test_a_trend_is_not_an_anomaly():
    rising = np.arange(6000) / 300 + np.random.default_rng(0).normal(0, 0.1, 6000)
    with pytest.warns(UserWarning, match="keeps rising"):
        detector = rangead.SeriesDetector().fit(rising[:3000])
    rising[5000] += 2
    report = detector.report(rising[3000:])
    assert report.is_anomaly[:2000].mean() < 0.1 and report.score.argmax() in (2000, 2001)


def test_save_and_load(detector, tmp_path):
    detector.save(tmp_path / "guard")
    new = sensors(200, seed=5)
    assert rangead.load(tmp_path / "guard").report(new).score.tolist() == detector.report(new).score.tolist()
    with pytest.raises(TypeError, match="not independent"):
        rangead.DriftAlarm(detector)


def test_a_wandering_sensor_does_not_drown_the_others():
    """From a short history, in which a random walk shows little of where it will go."""
    wins = []
    for seed in range(4):
        random = np.random.default_rng(seed)
        readings = random.normal(size=(1200, 4))
        readings[:, :2] = readings[:, :2].cumsum(axis=0)
        readings[600:700, 3] += 3
        score = rangead.SeriesDetector().fit(readings[:400]).report(readings).score
        wins.append(np.mean(score[620:700, None] > score[800:]))
    assert np.mean(wins) > 0.9


def test_times_of_day_order_a_series_unless_they_start_over():
    log = sensors(600).with_columns(pl.col("time").dt.strftime("%H:%M:%S"))
    detector = rangead.SeriesDetector("time").fit(log)
    assert detector.source.interval == 1
    with pytest.raises(ValueError, match="times of day that start over"):
        detector.report(pl.concat([log, log]))


def test_the_rate_holds_at_the_start_of_a_file(detector):
    later = sensors(6000, seed=6)
    starts = [detector.report(later[at : at + 48]).is_anomaly for at in range(0, 6000, 50)]
    assert np.mean(starts) < 0.03
    assert detector.report(changed(later[:48], 2, flow=80.0)).is_anomaly[2]


def test_the_rate_holds_after_a_short_history():
    rates = []
    for seed in range(5):
        readings = np.random.default_rng(seed).normal(size=(6000, 3))
        readings[-1, 0] = 12
        flagged = rangead.SeriesDetector().fit(readings[:1000]).report(readings).is_anomaly
        assert flagged[-1]
        rates.append(flagged[1000:].mean())
    assert np.mean(rates) < 0.03
