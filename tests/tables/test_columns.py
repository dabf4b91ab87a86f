"""A guard remembers how its columns are written, and looks at every one of them."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from samples import changed, orders, sensors

import rangead
from rangead import RangeAD

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def flagged(guard, table, **cells):
    return guard.report(table.with_columns(**{name: pl.lit(cell) for name, cell in cells.items()})).is_anomaly.mean()


def test_the_fitted_decimal_mark_settles_what_a_new_file_leaves_open(cli, random):
    amounts = [
        random.choice(["-1.250", "3.100", f"{-random.lognormal(3, 0.4):.2f}".replace(".", ",")]) for _ in range(800)
    ]
    pl.DataFrame({"amount": amounts, "kind": "x"}).write_csv("year.csv")
    Path("short.csv").write_text('amount,kind\n"-1.250",x\n"3.100",x\n')
    cli("fit", "year.csv", "-o", "guard")
    cli("score", "guard", "short.csv", "--fail-on-anomaly")


@pytest.mark.parametrize("form", ["%H.%M.%S", "%d.%m.%Y %H.%M", "%Y-%m-%dT%H.%M.%S"])
def test_times_with_dots(form):
    table = orders()["placed", "price"].with_columns(pl.col("placed").dt.truncate("1m"))
    dotted, plain = (
        table.with_columns(pl.col("placed").dt.strftime(f))
        for f in (form, form.replace("H.%M.", "H:%M:").replace("H.", "H:"))
    )
    guards = [RangeAD(random_state=0).fit(normal) for normal in (dotted, plain)]
    assert not guards[0].left_out_
    for rows in (slice(None), slice(1)):
        assert guards[0].report(dotted[rows]).score.tolist() == guards[1].report(plain[rows]).score.tolist()


@pytest.mark.parametrize(
    "guard", [lambda **o: RangeAD(random_state=0, **o), lambda **o: rangead.SeriesDetector("time", **o)]
)
def test_the_clock_is_the_local_one_after_summer_time_begins(guard, random):
    time = pd.date_range("2025-02-01", "2025-04-14", freq="15min", tz="Europe/Berlin")
    power = np.where((time.hour >= 8) & (time.hour < 17), 50.0, 10.0) + random.normal(0, 1, len(time))
    typed, offsets, utc = (
        pd.DataFrame({"time": stamps, "kw": power})
        for stamps in (time, [t.isoformat() for t in time], time.tz_convert("UTC").strftime("%FT%TZ"))
    )
    winter, summer = time < "2025-03-29", time > "2025-03-31"
    expected = guard().fit(offsets[winter]).report(offsets[summer])
    assert expected.is_anomaly.mean() < 0.03
    for fitted, new in ((guard().fit(typed[winter]), utc), (guard(timezone="Europe/Berlin").fit(utc[winter]), typed)):
        assert fitted.report(new[summer]).score.tolist() == expected.score.tolist()
    with pytest.raises(ValueError, match="--timezone"):
        guard().fit(offsets[winter]).report(utc[summer])


@pytest.mark.parametrize(
    ("codes", "new"), [(["01234", "20095", "50667", "80331"], "30159"), (2**60 + np.arange(4), 2**60 + 9)]
)
def test_codes_are_not_quantities(codes, new, random):
    table = pl.DataFrame({"code": random.choice(codes, 600), "a": random.normal(size=600)})
    guard = RangeAD(random_state=0).fit(table)
    assert flagged(guard, table, code=new) == 1 and flagged(guard, table) < 0.03


def test_the_user_can_state_any_columns_kind(cli, random):
    table = orders().with_columns(shop=random.choice([10, 20, 30], 600), size=random.choice(["01", "02"], 600))
    kinds = {"shop": "category", "size": "number", "order_id": "number", "city": "text"}
    table.write_csv("normal.csv")
    options = [word for pair in kinds.items() for word in ("--kind", "=".join(pair))]
    facts = json.loads(cli("fit", "normal.csv", "-o", "guard", "--json", *options).out)
    assert kinds.items() - facts["columns"].items() == {("city", "text")} and "city" in facts["left_out"]
    assert rangead.load("guard").kinds == kinds
    assert flagged(RangeAD(kinds=kinds, random_state=0).fit(table), table, shop=15) == 1
    assert "must be one of" in cli("fit", "normal.csv", "-o", "guard", "--kind", "shop=code", code=1).err


@pytest.mark.parametrize("stand_in", [-200, -9999, 9999])
def test_a_stand_in_for_missing_does_not_set_the_range(stand_in, random, tmp_path):
    rows = np.column_stack([random.normal(18, 6, 1500), random.normal(size=1500)])
    rows[::12, 0] = stand_in
    new = np.array([[stand_in, 0], [np.nan, 0], [18, 0], [-50, 0], [90, 0]])
    with pytest.warns(UserWarning, match=f"In 'x0', {stand_in} is read as missing"):
        guard = RangeAD(random_state=0).fit(rows)
    assert guard.predict(new).tolist() == [1, 1, 1, -1, -1]
    guard.export_onnx(tmp_path / "guard.onnx")
    (scores,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["score"], {"input": new.astype(np.float32)})
    np.testing.assert_allclose(scores, guard.report(new).score, rtol=1e-3, atol=1e-3)
    assert RangeAD(missing={"x0": []}, random_state=0).fit(rows).predict(new[:2]).tolist() == [1, -1]
    series = rangead.SeriesDetector().fit(rows)
    assert series.report(np.vstack([rows[1:200], new[3]])).is_anomaly[-1]
    assert series.update(new[0]).score == rangead.SeriesDetector().fit(rows).update(new[1]).score


def test_stand_ins_on_the_command_line(cli):
    changed(changed(orders(), 3, quantity="unknown"), 5, quantity=0).write_csv("normal.csv")
    cli("fit", "normal.csv", "-o", "guard", "--missing", "quantity=0", "--missing", "quantity=Unknown")
    (column,) = (column for column in rangead.load("guard").source.columns if column.name == "quantity")
    assert (column.stand_ins, column.missing_words) == ((0,), ("unknown",))


def ledger(month, rows=1500):
    random, first = np.random.default_rng(month), month * 10_000
    return pl.DataFrame(
        {
            "x": random.normal(size=rows),
            "amount": first + np.sort(random.choice(10_000, rows, replace=False)),
            "year": 2023 + month // 12,
            "month": month % 12 + 1,
            "customer_id": [f"C-{number}" for number in random.permutation(rows) + first],
            "uuid": [random.bytes(8).hex() for _ in range(rows)],
            "day": f"{2023 + month // 12}-{month % 12 + 1:02}-01",
            "remark": [f"call back about item {number} soon" for number in range(rows)],
            "spare": None,
        }
    )


@pytest.fixture(scope="module")
def ledger_guard(tmp_path_factory):
    path = tmp_path_factory.mktemp("ledger") / "guard"
    RangeAD(random_state=0).fit(ledger(5, 5000)).save(path)
    return rangead.load(path)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *(("amount", cell) for cell in (-9e9, 9e12, 0.5, None, "soon")),
        ("month", 47),
        ("year", 1900),
        *(("customer_id", cell) for cell in ("", "C-", "50001", "C-5000100000000")),
        ("uuid", "abc"),
        ("uuid", "not-a-hex-string"),
        *(("day", cell) for cell in ("1900-01-01", "1970-01-01", "soon")),
        ("remark", None),
        ("spare", "x"),
    ],
)
def test_a_column_that_is_left_out_gets_a_plain_check(ledger_guard, name, cell):
    new = ledger(6, 20).with_columns(pl.lit(0.0).alias("x"), pl.lit(cell).alias(name))
    assert name in ledger_guard.left_out_ and ledger_guard.report(new).is_anomaly.all()
    assert [reason.column for reason in ledger_guard.explain(new)[0].columns] == [name]


@pytest.mark.parametrize("month", [4, 6, 12, 40])
def test_other_months_pass_the_plain_checks(ledger_guard, month):
    assert flagged(ledger_guard, ledger(month)) < 0.025


def test_a_rising_sensor_must_stay_near_its_trend(random):
    log = sensors(4000).with_columns(
        temperature=20 + np.arange(4000) * 0.002 + random.normal(0, 0.2, 4000), state=pl.lit("on")
    )
    guard, later = rangead.SeriesDetector("time").fit(log[:2000]), log[3000:]
    assert flagged(guard, later) < 0.1
    for wrong in (later.with_columns(pl.col("temperature") + 500), later.with_columns(state=pl.lit("???"))):
        assert guard.report(wrong).is_anomaly.all() and guard.explain(wrong[:1])[0].columns
        guard.reset()
        assert guard.update(wrong.row(0, named=True)).is_anomaly[0]


def test_a_column_of_many_values_blinds_no_other(random):
    def sales(rows):
        names = [f"c{number}" for number in random.integers(1000, size=rows)]
        return pl.DataFrame(
            {"client": names, "pay": random.choice(["card", "cash"], rows), "a": random.normal(size=rows)}
        )

    guard, new = RangeAD(random_state=0).fit(sales(3000)), sales(200).with_columns(pay=pl.lit("crad"))
    assert guard.report(new).is_anomaly.all()
    assert {found.columns[0].column for found in guard.explain(new)} == {"pay"}
