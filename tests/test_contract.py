"""What every kind of guard promises."""

import copy
import pickle
import re
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import polars as pl
import pytest
import torch
from models import assert_same_report, cnn, exported, hugging_face, mlp, texts
from samples import changed, orders, sensors

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass
class Kind:
    fit: Any  # takes the options of `rangead.fit`
    normal: Any  # so many fresh normal inputs
    spoil: Any  # the same inputs, with a value that is not finite in the last one
    model: Any = None
    has_tokens: bool = False

    def load(self, path):
        return rangead.load(path, self.model)


def with_nan(values):
    values = torch.as_tensor(values).clone()
    values[-1].view(-1)[0] = torch.nan
    return values.numpy()


def seeds():
    return int(torch.randint(50, ()))


def of_model(model, *shape):
    def normal(rows):
        return torch.randn(rows, *shape).numpy()

    return Kind(lambda **options: rangead.fit(model, normal(600), **options), normal, with_nan, model)


def of_tokens():
    model = hugging_face("gpt2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.transformer.wte.weight.data[49] = torch.nan

    def normal(rows):
        return torch.randint(2, 25, (rows, 6))

    def spoil(ids):
        return torch.cat([ids[:-1], torch.full_like(ids[-1:], 49)])

    return Kind(lambda **options: rangead.fit_tokens(model, texts(900), **options), normal, spoil, model, True)


def of_app():
    kind = of_model(cnn(), 3, 6, 6)
    kind.fit = lambda **options: rangead.fit(kind.model, kind.normal(600), call=kind.model.forward, **options)
    return kind


def of_table():
    def fit(seed=0, max_rows=None, anomalies=None, **options):
        return rangead.RangeAD(random_state=seed, **options).fit(orders(), orders()["express"], anomalies)

    return Kind(fit, lambda rows: orders(rows + 1, seeds())[:rows], lambda t: changed(t, len(t) - 1, price=np.inf))


def of_series():
    return Kind(
        lambda anomalies=None, **options: rangead.SeriesDetector("time", **options).fit(sensors(1500), anomalies),
        lambda rows: sensors(rows, seeds()),
        lambda table: changed(table, len(table) - 1, flow=None),
    )


@pytest.fixture(params=["torch", "torch, pooled", "onnx", "onnx, pooled", "app", "tokens", "table", "series"])
def kind(request, tmp_path):
    framework, _, pooled = request.param.partition(", ")
    if framework not in ("torch", "onnx"):
        return {"app": of_app, "tokens": of_tokens, "table": of_table, "series": of_series}[framework]()
    model, shape = (cnn(), (3, 6, 6)) if pooled else (mlp(), (8,))
    if framework == "onnx":
        model = exported(tmp_path / "model.onnx", model, {"input": torch.randn(2, *shape)})
    return of_model(model, *shape)


def explain(guard, data):
    return guard.explain(torch.as_tensor(data) if isinstance(guard, rangead.Monitor | rangead.AppMonitor) else data)


OPTIONS = [
    {},
    {"false_alarm_rate": 0.1, "confidence": 0.9, "quantile": 0.02, "seed": 3, "max_rows": 300},
    {"method": "paper", "borders": "iqr", "factor": 0.5, "max_neurons": 12},
    {"method": "paper", "neuron_fraction": 0.25},
    {"contamination": 0.1, "borders": "extrema"},
]


def test_the_options_above_are_all_that_there_are():
    assert set().union(*OPTIONS) == set(rangead.SeriesDetector().settings.options)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_everything_survives_saving(kind, options, tmp_path):
    try:
        guard = kind.fit(**options)
    except ValueError as error:
        assert "neuron_fraction is no threshold for sequences" in str(error)
        return
    guard.save(tmp_path / "guard")
    loaded, data, more = kind.load(tmp_path / "guard"), kind.normal(30), kind.normal(300)
    assert type(loaded) is type(guard) and loaded.summary() == guard.summary()
    assert loaded.fitted.settings == guard.fitted.settings
    assert_same_report(loaded.report(data), guard.report(data), 0)
    assert list(map(str, explain(loaded, data))) == list(map(str, explain(guard, data)))
    assert loaded.calibrate(more).threshold == guard.calibrate(more).threshold


def test_every_option_of_a_table_or_series_survives_saving(tmp_path):
    german = orders().with_columns(pl.col(pl.Float64).cast(pl.String).str.replace(r"\.", ","))
    shared = {"decimal": ",", "day_first": True, "ignore": ("discount",), "keep": ("order_id",)}
    shared |= {"kinds": {"quantity": "number"}, "missing": {"total": ["-1", "lost"]}, "timezone": "Asia/Tokyo"}
    network = {"task": "regression", "hidden_layer_sizes": (9, 7), "epochs": 2, "learning_rate": 0.1}
    table = rangead.RangeAD(**shared, **network, random_state=4).fit(german, german["quantity"])
    series = rangead.SeriesDetector("placed", **shared).fit(german)
    new = german.with_columns(price=pl.lit("1.250"), placed=pl.lit("01/02/2024 10:00"))
    for guard in (table, series):
        guard.save(tmp_path / "guard")
        loaded = rangead.load(tmp_path / "guard")
        names = [*shared, *(table.get_params() if guard is table else ["time", "settings"])]
        assert [getattr(loaded, name) for name in names] == [getattr(guard, name) for name in names]
        assert_same_report(loaded.report(new), guard.report(new), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda guard: pickle.loads(pickle.dumps(guard))])
def test_copies(kind, duplicate):
    guard, data = kind.fit(), kind.normal(9)
    assert_same_report(duplicate(guard).report(data), guard.report(data), 0)


def test_an_input_scores_the_same_whatever_follows_it(kind, method):
    guard, data = kind.fit(method=method), kind.normal(40)
    whole = guard.report(data)
    for rows in (33, 1):
        assert_same_report(guard.report(data[:rows]), whole[:rows])


def test_no_inputs(kind, tmp_path):
    guard, none = kind.fit(), kind.normal(3)[:0]
    report = guard.report(none).numpy()
    assert [getattr(report, field.name).shape for field in fields(report)] == [(0,)] * 5 + [(0, len(guard.layers))]
    assert explain(guard, none) == []
    rangead.write_report(tmp_path / "page.html", guard, none)
    with pytest.raises(ValueError, match=r"no rows|got 0"):
        guard.calibrate(none)


def test_what_is_not_finite_is_flagged_and_touches_nothing_else(kind, method):
    guard, data = kind.fit(method=method), kind.normal(8)
    report = guard.report(kind.spoil(data)).numpy()
    assert report.is_anomaly[-1] and report.score[-1] == report.score.max() < np.inf
    assert report.p_value[-1] == report.p_value.min()
    assert_same_report(report[:-1], guard.report(data)[:-1])
    assert explain(guard, kind.spoil(data))[-1].is_anomaly


def test_calibrate_moves_the_threshold_and_keeps_the_ranges(kind):
    guard = kind.fit()
    ranges, threshold = guard.ranges, guard.threshold
    assert guard.calibrate(kind.normal(3000), false_alarm_rate=0.2) is guard
    assert guard.threshold < threshold and guard.false_alarm_rate_ == pytest.approx(0.2, abs=0.002)
    np.testing.assert_equal(guard.ranges, ranges)
    assert 0.12 < guard.report(kind.normal(3000)).numpy().is_anomaly.mean() < 0.28
    traffic = kind.normal(500)
    flags = guard.calibrate(traffic, contamination=0.1).report(traffic).is_anomaly
    assert flags.sum() == 50
    with pytest.raises(TypeError, match="no option 'rate'"):
        guard.calibrate(traffic, rate=0.1)


def test_properties_reports_and_explanations_agree(kind, method):
    guard, data = kind.fit(method=method, false_alarm_rate=0.2), kind.normal(120)
    report, explanations = guard.report(data).numpy(), explain(guard, data)
    assert isinstance(guard, rangead.Guard) and report.is_anomaly.any()
    assert report.is_anomaly.tolist() == (report.score > guard.threshold).tolist()
    assert list(guard.ranges) == guard.layers and all(name in guard.summary() for name in guard.layers)
    widths = [borders.shape[1] for borders in guard.ranges.values()]
    np.testing.assert_allclose(report.layer_fraction @ widths / guard.neurons, report.fraction, atol=1e-6)
    np.testing.assert_allclose([found.score for found in explanations], report.score, rtol=1e-3, atol=1e-3)
    assert all(set(found.layers) == set(guard.layers) for found in explanations)
    neurons = [neuron for found in explanations for neuron in found.neurons]
    assert neurons and not any(neuron.low <= neuron.value <= neuron.high for neuron in neurons)


def test_the_page_counts_the_flags(kind, tmp_path):
    guard, data = kind.fit(), kind.spoil(kind.normal(60))
    rangead.write_report(tmp_path / "page.html", guard, data, np.arange(60) == 59)
    page = (tmp_path / "page.html").read_text()
    assert re.search(r"<strong>(\d+) of 60<", page)[1] == str(int(guard.report(data).is_anomaly.sum()))
    assert "ROC: area 1.000" in page and "<article" in page


def test_another_rate_needs_no_data(kind, method):
    guard, normal = kind.fit(method=method), kind.normal(1500)
    before = guard.report(normal).numpy()
    after = guard.calibrate(false_alarm_rate=0.2).report(normal).numpy()
    assert after.score.tolist() == before.score.tolist() and after.p_value.tolist() == before.p_value.tolist()
    assert after.is_anomaly.tolist() == (after.p_value <= 0.2 + 1e-6).tolist() and guard.false_alarm_rate_ <= 0.2
    with pytest.raises(ValueError, match="needs 99,999 calibration rows"):
        guard.calibrate(false_alarm_rate=1e-5)
    with pytest.raises(ValueError, match="Without data"):
        guard.calibrate(confidence=0.9)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_more_of_the_same_changes_little(kind, options):
    if "neuron_fraction" in options and kind.has_tokens:
        options = {"method": "paper"}
    guard, normal = kind.fit(**options), kind.normal(600)
    before, rows = guard.report(normal).numpy(), guard.detector.rows
    with pytest.raises(ValueError, match=r"no rows|0 sample"):
        guard.partial_fit(normal[:0])
    assert_same_report(guard.report(normal), before, 0)
    after = guard.partial_fit(kind.spoil(kind.normal(150))).report(normal).numpy()
    assert guard.detector.rows > rows and abs(after.is_anomaly.mean() - before.is_anomaly.mean()) < 0.06


def test_evaluate(kind):
    guard, normal = kind.fit(), kind.normal(300)
    found = guard.evaluate(normal, kind.spoil(kind.normal(1)))
    assert (found.false_alarms.flagged, found.false_alarms.total) == (guard.report(normal).is_anomaly.sum(), 300)
    assert found.anomalies.share == 1 and len(found.faults) >= 4 and all(name in str(found) for name in found.faults)
    with pytest.raises(ValueError, match="no rows"):
        guard.evaluate(normal[:0])


def test_known_anomalies_are_learnt_and_saved(kind, tmp_path):
    known = kind.normal(10)
    plain, told = kind.fit(), kind.fit(anomalies=known)
    told.save(tmp_path / "guard")
    assert_same_report(kind.load(tmp_path / "guard").report(known), told.report(known), 0)
    assert told.report(known).p_value.mean() < plain.report(known).p_value.mean() - 0.05
    assert told.false_alarm_rate_ == plain.false_alarm_rate_
    with pytest.raises(ValueError, match="cannot learn from anomalies"):
        kind.fit(method="paper", anomalies=known)
    with pytest.raises(ValueError, match=r"no rows|0 sample"):
        kind.fit(anomalies=known[:0])
