import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import changed, orders, python
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris, load_wine
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import rangead
from rangead import RangeAD

pytestmark = pytest.mark.filterwarnings("ignore:Left out column", "ignore::sklearn.exceptions.ConvergenceWarning")
normal = np.random.default_rng(0).normal


@pytest.fixture(scope="module")
def detector():
    with pytest.warns(UserWarning, match="Left out column"):
        return RangeAD(random_state=0).fit(orders(1500))


@parametrize_with_checks([RangeAD()])
def test_scikit_learn(estimator, check):
    """Two checks want a flagged row among 300 clean training rows, which about one seed in three gives."""
    check(estimator)


def test_column_names(detector):
    check_dataframe_column_names_consistency("RangeAD", RangeAD())
    with pytest.raises(ValueError, match="same order"):
        detector.predict(orders(5)[:, ::-1])


def test_identifiers_and_free_text_are_left_out(detector):
    assert detector.left_out_ == {"order_id": "it is an identifier", "remark": "it is free text"}
    assert "order_id" not in RangeAD(keep=["order_id"]).fit(orders()).left_out_


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("ticket", np.arange(500) * 3 + 7, False),
        ("created", 1.7e9 + np.arange(500) * 61.5, False),
        ("year", np.arange(500) // 200 + 2021, False),
        ("sorted_amount", np.sort(np.exp(normal(9, 1, 500)).round()), True),
        ("number_of_rooms", np.arange(500) % 30, True),
    ],
)
def test_counters_are_told_from_measurements(name, values, kept):
    assert (name not in RangeAD().fit(pl.DataFrame({name: values, "x": normal(size=500)})).left_out_) == kept


def test_later_rows_are_not_odd_for_being_later(detector):
    assert detector.report(orders(3000, seed=1, start="2025-06-01")).is_anomaly.mean() < 0.025


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"city": "Oslo"}, "city = Oslo (never seen"),
        ({"price": "call us"}, "price = call us (not a finite number)"),
        ({"price": None}, "price is missing (never missing"),
        ({"total": float("inf")}, "not a finite number"),
        ({"quantity": 400}, "quantity = 400 (usually 1 to 8)"),
        ({"placed": "soon"}, "placed = soon (not a date)"),
        ({"placed": "2024-02-06 02:00:00"}, "placed = 2024-02-06 02:00:00 (an unusual time"),
    ],
)
def test_one_bad_cell_is_flagged_and_named(detector, cells, words):
    clean = orders(8, seed=2)
    dirty = changed(clean, 0, **cells)
    report = detector.report(dirty)
    assert report.is_anomaly[0]
    assert report.score[1:].tolist() == detector.report(clean).score[1:].tolist()
    assert words in str(detector.explain(dirty)[0].columns[0])


def test_a_missing_value_is_as_normal_as_it_was(detector):
    new = orders(1000, seed=3).with_columns(discount=pl.lit(None, pl.Float64))
    assert detector.report(new).is_anomaly.mean() < 0.03


def test_pandas_polars_and_text_agree(detector):
    new = orders(50, seed=4)
    expected = detector.score_samples(new).tolist()
    pandas = new.to_pandas()
    for table in (
        pandas,
        pandas.convert_dtypes(),
        pandas.astype(object),
        pandas.astype({"city": "category"}),
        new.cast(pl.String),
    ):
        assert detector.score_samples(table).tolist() == expected


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_diabetes, load_digits])
def test_the_corrupted_column_is_the_first_reason(load):
    rows, random = load().data, np.random.default_rng(0)
    train, test = np.split(random.permutation(rows), [len(rows) * 2 // 3])
    detector = RangeAD(random_state=0).fit(train)
    test = test[detector.predict(test) == 1][:150]
    columns = random.integers(rows.shape[1], size=len(test))
    test[np.arange(len(test)), columns] += random.choice([-4, 4], len(test)) * (rows.std(axis=0)[columns] + 1e-3)
    named = [
        found.columns[0].column == f"x{column}"
        for found, column in zip(detector.explain(test), columns, strict=True)
        if found.is_anomaly
    ]
    assert len(named) >= 10 and np.mean(named) >= 0.9


def test_a_huge_heavy_tailed_column_blinds_nothing():
    rows = np.column_stack([1e12 * np.exp(normal(0, 4, 2000)), 1e15 + normal(0, 99, 2000), normal(0, 1e-9, 2000)])
    new = np.median(rows, axis=0) + np.diag([0, 900, 9e-9])
    assert RangeAD(random_state=0).fit(rows).predict(new).tolist() == [1, -1, -1]


def test_ties_constants_and_odd_sizes(method):
    binary = np.repeat([0.0, 1], [800, 200])[:, None]
    detector = RangeAD(method=method, false_alarm_rate=0.1, random_state=0).fit(binary)
    assert (detector.predict(binary) == 1).all() and detector.false_alarm_rate_ == 1 / 200
    assert [detector.predict(binary[:rows]).shape for rows in (33, 1, 0)] == [(33,), (1,), (0,)]
    constant = RangeAD(method=method).fit(np.full((20, 2), 7.0))
    assert constant.predict([[7, 7], [7, 8], [7, np.nan]]).tolist() == [1, -1, -1]
    assert np.isfinite(constant.score_samples([[7, 7], [np.inf, 1e300]])).all()


def test_an_infinite_value_at_fit_poisons_nothing():
    rows = normal(size=(500, 3))
    rows[7, 1] = np.inf
    with pytest.warns(UserWarning, match="Left out 1 rows .* 'x1'"):
        assert RangeAD().fit(rows).predict([[0, 0, 0], [0, 30, 0]]).tolist() == [1, -1]


def test_a_row_has_the_same_bits_in_any_batch():
    detector, new = RangeAD(random_state=0).fit(normal(size=(500, 21))), normal(size=(9000, 21))
    assert [detector.score_samples(row[None])[0] for row in new[::500]] == detector.score_samples(new)[::500].tolist()


def test_held_out_rows_set_only_the_threshold():
    rates = [
        RangeAD(false_alarm_rate=0.05, random_state=seed)
        .fit(normal(size=(100, 5)))
        .report(normal(size=(300, 5)))
        .is_anomaly.mean()
        for seed in range(100)
    ]
    assert 0.025 < np.mean(rates) < 0.05 + 3 * np.std(rates) / 10


def test_the_network_predicts_classes_and_numbers():
    wine = load_wine(as_frame=True)
    names = pd.Series(wine.target_names[wine.target])
    classifier = RangeAD(random_state=0).fit(wine.data, names)
    assert (classifier.predict_target(wine.data) == names).mean() > 0.95
    assert classifier.predict_target_proba(wine.data).shape == (178, 3)
    rows = normal(size=(800, 3))
    amounts = 1e6 + 1e3 * rows.sum(axis=1)
    assert np.abs(RangeAD(random_state=0).fit(rows, amounts).predict_target(rows) - amounts).mean() < 200
    with pytest.raises(ValueError, match="without y"):
        RangeAD().fit(rows).predict_target(rows)


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_guards_a_fitted_mlp(kind, activation, method):
    rows = normal(size=(400, 4))
    mlp = kind(hidden_layer_sizes=(20, 9), activation=activation, max_iter=5, random_state=0).fit(rows, rows[:, 0] > 0)
    detector = RangeAD(network=mlp, method=method, random_state=0).fit(rows)
    np.testing.assert_allclose(detector.predict_target(rows), mlp.predict(rows), atol=1e-5)
    assert detector.score_samples([[9, -9, 9, 9]])[0] < np.quantile(detector.score_samples(rows), 0.02)


def test_the_papers_set_up_counts_before_relu():
    rows = normal(size=(300, 4))
    options = {"method": "paper", "hidden_layer_sizes": (30, 30), "epochs": 5, "learning_rate": 0.001}
    detector = RangeAD(**options, random_state=0).fit(rows, rows[:, 0] > 0)
    assert [(tap.name, tap.width) for tap in detector.detector.taps] == [("hidden1", 30), ("hidden2", 30)]
    assert detector.detector.borders[0].mean() < 0
    assert (-detector.score_samples(3 * rows) == detector.report(3 * rows).count).all()


def test_calibrate_and_max_neurons():
    detector = RangeAD(max_neurons=50, random_state=0).fit(normal(size=(500, 4)))
    assert detector.detector.layout.neurons == 50
    assert detector.calibrate(normal(size=(999, 4)), false_alarm_rate=0.1).false_alarm_rate_ == pytest.approx(
        0.1, abs=0.003
    )


def test_saves_and_loads_without_torch(detector, tmp_path):
    new = orders(20, seed=5)
    detector.save(tmp_path / "guard")
    new.write_parquet(tmp_path / "new.parquet")
    code = (
        "import rangead, polars, sys; new = polars.read_parquet('new.parquet');"
        "print(rangead.load('guard').score_samples(new).tolist(), 'torch' in sys.modules)"
    )
    assert python(code, cwd=tmp_path).strip() == f"{detector.score_samples(new).tolist()} False"
    for twin in (pickle.loads(pickle.dumps(detector)), rangead.load(tmp_path / "guard")):
        assert str(twin.explain(new)[0]) == str(detector.explain(new)[0])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_regressor_notices_targets_past_the_trained_ones(sign):
    rows = np.random.default_rng(0).normal(size=(3000, 20))
    target = rows.sum(axis=1)
    odd = sign * target > np.quantile(sign * target, 0.9)
    detector = rangead.RangeAD(random_state=0).fit(rows[~odd][:2000], target[~odd][:2000])
    normal, beyond = (detector.report(part).score for part in (rows[~odd][2000:], rows[odd]))
    assert np.mean(beyond[:, None] > normal) > 0.88


@pytest.mark.parametrize("form", ["%H:%M", "%H:%M:%S", "%I:%M %p", None])
def test_a_time_of_day_is_read_as_one(form):
    def table(seed):
        placed = orders(seed=seed)["placed"]
        clock = placed.dt.time() if form is None else placed.dt.strftime(form)
        return pl.DataFrame({"at": clock, "price": orders(seed=seed)["price"]})

    detector = rangead.RangeAD(random_state=0).fit(table(0))
    assert not detector.left_out_ and detector.report(table(1)).is_anomaly.mean() < 0.04
    (night,) = detector.explain(pl.DataFrame({"at": ["3:10"], "price": [150.0]}))
    assert night.is_anomaly and night.columns[0].column == "at"


def test_a_network_that_would_score_every_row_alike_is_an_error():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    with warnings.catch_warnings(action="ignore"):
        network = MLPClassifier((4,), max_iter=1).fit(rows, rows[:, 0] > 0)
    network.coefs_[0][:] = 0
    with pytest.raises(ValueError, match="all scores would be equal"):
        rangead.RangeAD(method="paper", network=network).fit(rows)
