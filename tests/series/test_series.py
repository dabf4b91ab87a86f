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


def rippled(steps, seed):
    """A beat in every 50 steps."""
    phase = np.arange(steps) % 50
    return np.exp(-np.square(phase - 10) / 30) + 0.5 * np.exp(-np.square(phase - 30) / 30) + noise(steps, seed)


def noise(steps, seed):
    return np.random.default_rng(seed).normal(0, 0.02, steps)


def test_an_odd_shape_of_usual_readings_is_found_and_hindsight_puts_it_in_its_place():
    guard, later = rangead.SeriesDetector().fit(rippled(3000, 0)), rippled(2000, 1)
    later[1020:1040] = later[1000:1020]  # a second beat as high as the first
    live, hindsight = guard.report(later), guard.report(later, hindsight=True)
    assert "shape over 50" in guard.layers and live.is_anomaly[1030:1070].all() and not live.is_anomaly[1000:1020].any()
    assert hindsight.is_anomaly[1020:1040].all() and 1020 <= hindsight.score.argmax() < 1040
    assert hindsight.is_anomaly.tolist() == (hindsight.score > guard.threshold).tolist()
    ((start, end),) = guard.incidents(later).select("start", "end").rows()
    assert 1015 <= start <= 1030 <= end <= 1045


def test_shapes_match_a_slow_search():
    readings = sensors(700)["pressure", "flow"].to_numpy(writable=True)
    source = rangead.SeriesDetector().fit(readings).source
    (rows,), values = source.batches(readings, ""), (readings - source.fleet.centre) / source.fleet.scale
    for index, shapes in enumerate(source.patterns.shapes, 2):
        for step in (2 * shapes.width, 30, 333, 699):
            count = min(shapes.means.shape[2], (step + 1) // shapes.width)
            points = values[step::-1][: count * shapes.width, 1].reshape(count, -1).mean(axis=1)
            errors = points - shapes.means[1, :, :count]
            squares = np.square(errors - errors.mean(axis=1, keepdims=True))
            misfit = squares[squares.sum(axis=1).argmin(), : shapes.judged].sum() / shapes.judged
            found = rows.misfits[step, 2 * index + 1] * source.patterns.units[index, 0, 1]
            assert found == pytest.approx(misfit, rel=1e-2, abs=1e-6)


def test_hindsight_reaches_across_no_silence_and_keeps_outright_alarms(detector):
    first, second = sensors(300, 1), sensors(900, 2)[600:].with_columns(pl.col("flow") + 20)
    both = changed(pl.concat([first, second]), 100, flow=None)
    report = detector.report(both, hindsight=True)
    assert report.score[:300] == pytest.approx(detector.report(both[:300], hindsight=True).score, rel=1e-4)
    assert report.is_anomaly[100] and report.is_anomaly[:300].mean() < 0.05 and report.is_anomaly[300:].all()


def test_a_lasting_change_is_one_incident_until_it_is_added():
    def faster(steps, seed):
        return np.sin(np.arange(steps) / 3) + noise(steps, seed)

    usual = np.sin(np.arange(4000) / 7) + noise(4000, 0)
    guard, log = rangead.SeriesDetector().fit(usual[:3000]), np.append(usual[3000:], faster(1500, 1))
    ((start, end),) = guard.incidents(log).select("start", "end").rows()
    assert abs(start - 1000) < 20 and end > 2480
    guard.partial_fit(log[900:])
    assert guard.incidents(faster(2000, 2)).is_empty() and guard.incidents(usual[3000:]).is_empty()
    assert len(guard.incidents(np.sin(np.arange(1000) / 15))) == 1


def test_an_event_in_the_history_is_set_aside():
    history, later = rippled(3000, 0), rippled(1000, 1)
    history[1500:1600] *= 3
    later[500:600] *= 2
    with pytest.warns(UserWarning, match=r"Set aside the steps from 14\d\d to 1[67]\d\d"):
        guard = rangead.SeriesDetector().fit(history)
    assert len(guard.incidents(later)) == 1


def test_gaps_that_the_history_has_are_no_silence():
    log = sensors(3000).filter(pl.int_range(3000) % 500 < 400)
    guard = rangead.SeriesDetector("time").fit(log)
    assert "silence" not in guard.incidents(log)["kind"]
    assert guard.incidents(pl.concat([log[:500], log[900:]]))["kind"].to_list().count("silence") == 1


def test_a_low_rate_gets_as_many_steps_as_it_needs(monkeypatch):
    monkeypatch.setattr("rangead.series.rehearsal.MOST_JUDGED", 1000)
    monkeypatch.setattr("rangead.series.fitting.MOST_ROWS", 500)
    assert rangead.SeriesDetector(false_alarm_rate=5e-4).fit(noise(5000, 0)).false_alarm_rate_ == 5e-4
