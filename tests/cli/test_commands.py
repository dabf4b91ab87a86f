import csv
import io
import json
import subprocess
import sys
import time
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from samples import changed, orders, python, sensors


@pytest.fixture
def fitted(cli):
    orders().write_csv("normal.csv")
    changed(orders(40, seed=1), 3, total=99_999.0).write_csv("new.csv")
    return cli("fit", "normal.csv", "-o", "guard", "--target", "express", "--ignore", "discount,city")


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_fit_tells_what_it_did_and_inspect_repeats_it(cli, fitted):
    assert "Left out column 'order_id': it is an identifier" in fitted.err
    assert cli("inspect", "guard").out == fitted.out
    facts = json.loads(cli("inspect", "guard", "--json").out)
    assert facts["columns"] == {"placed": "date", "quantity": "number", "price": "number", "total": "number"}
    assert (facts["target"], facts["false_alarm_rate"]) == ("express", 0.01)


def test_score_keeps_every_cell_and_explains(cli, fitted):
    Path("new.csv").write_text(
        Path("new.csv").read_text().replace("Lyon", '" 007\n""x"" "').replace(",99999.0,", ",9.9999E4,")
    )
    summary = json.loads(cli("score", "guard", "new.csv", "-o", "out.csv", "--json").out)
    given, written = (rows_of(Path(name).read_text()) for name in ("new.csv", "out.csv"))
    assert [row[:9] for row in written] == given
    assert written[0][9:] == ["score", "p_value", "is_anomaly", "reasons", "prediction"]
    assert written[4][11] == "true" and written[4][12].startswith("total = 9.9999E4 (usually ")
    assert (summary["rows"], summary["anomalies"]) == (40, sum(row[11] == "true" for row in written))
    assert cli("score", "guard", "new.csv", "--fail-on-anomaly", code=3).out == Path("out.csv").read_text()


def test_columns_match_by_name_and_a_missing_one_is_named(cli, fitted):
    table = pl.read_csv("new.csv")
    table[:, ::-1].with_columns(score=1).write_csv("reversed.csv")
    scores = [pl.read_csv(cli("score", "guard", name).out.encode()) for name in ("new.csv", "reversed.csv")]
    assert scores[0]["score"].to_list() == scores[1]["rangead_score"].to_list()
    table.drop("price").write_csv("short.csv")
    assert "Missing column: 'price'" in cli("score", "guard", "short.csv", "-o", "out.csv", code=1).err
    assert not list(Path().glob("*out.csv*"))


def test_formulas_stay_text(cli, fitted):
    cells = ["=1+1", "+SUM(A1)", "-2+3", "@x", " =cmd", "\t=1", "-5.5", "+1e3", "-1.234,5", "-", "a=b"]
    table = orders(len(cells)).with_columns(pl.Series("=head", cells))
    table.write_csv("new.csv")
    written = [row[9] for row in rows_of(cli("score", "guard", "new.csv").out)]
    assert written == ["'" + cell for cell in ["=head", *cells[:6]]] + cells[6:]
    cli("score", "guard", "new.csv", "-o", "out.xlsx")
    column = openpyxl.load_workbook("out.xlsx").active["J"]
    assert "f" not in {cell.data_type for cell in column}
    assert [cell.value for cell in column[:3]] == ["=head", "=1+1", "+SUM(A1)"]


@pytest.mark.parametrize("suffix", ["tsv", "parquet", "xlsx"])
def test_other_formats_in_and_out(cli, fitted, suffix):
    table = pl.read_csv("new.csv", try_parse_dates=True)
    {
        "tsv": lambda name: table.write_csv(name, separator="\t"),
        "parquet": table.write_parquet,
        "xlsx": table.write_excel,
    }[suffix](f"new.{suffix}")
    cli("score", "guard", f"new.{suffix}", "-o", f"out.{suffix}")
    cli("score", "guard", f"out.{suffix}", "-o", "again.jsonl")
    expected = pl.read_csv(cli("score", "guard", "new.csv").out.encode())["score"]
    assert pl.read_ndjson("again.jsonl")["rangead_score"].to_list() == expected.to_list()


def test_no_command_overwrites_its_input(cli, fitted):
    Path("link.csv").symlink_to("new.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for words in (
        ["fit", "new.csv", "-o", "./new.csv"],
        ["score", "guard", "new.csv", "-o", "link.csv"],
        ["report", "guard", "new.csv", "-o", "guard"],
        ["export", "guard", "-o", "guard"],
    ):
        assert "is an input of this command" in cli(*words, code=1).err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_seed_and_rate(cli):
    orders().write_csv("normal.csv")
    cuts = [
        json.loads(cli("fit", "normal.csv", "-o", "guard", "--json", "--seed", seed, "--false-alarm-rate", 0.05).out)
        for seed in (1, 1, 2)
    ]
    assert cuts[0] == cuts[1] != cuts[2] and cuts[0]["false_alarm_rate"] == 0.05
    assert (
        "needs 9,999 held-out rows" in cli("fit", "normal.csv", "-o", "guard", "--false-alarm-rate", 1e-4, code=1).err
    )
    assert "Missing column: 'nope'" in cli("fit", "normal.csv", "-o", "guard", "--ignore", "nope", code=1).err


def test_a_file_with_only_a_header(cli, fitted):
    orders()[:0].write_csv("none.csv")
    assert len(rows_of(cli("score", "guard", "none.csv").out)) == 1
    assert "no rows" in cli("fit", "none.csv", "-o", "other", code=1).err


def test_a_large_file_is_sampled_and_streamed(cli, monkeypatch):
    monkeypatch.setattr("rangead.files.delimited.BLOCK_BYTES", 20_000)
    monkeypatch.setattr("rangead.tables.fitting.SAMPLE_ROWS", 1000)
    orders(3000).write_csv("normal.csv")
    assert "a random 1,000 of the 3,000 rows" in cli("fit", "normal.csv", "-o", "guard").err
    assert pl.read_csv(cli("score", "guard", "normal.csv").out.encode())["order_id"].to_list() == list(range(3000))


def test_drift_in_time_ordered_rows(cli, fitted):
    pl.concat([orders(500, seed=2), orders(300, seed=3).with_columns(pl.col("total") * 2)]).write_csv("new.csv")
    drift = json.loads(cli("score", "guard", "new.csv", "-o", "out.csv", "--time-ordered", "--json").out)["drift"]
    assert 480 <= drift["since"] <= 520 and drift["percentile"] > 0.7


def test_series(cli):
    sensors().write_csv("history.csv")
    changed(sensors(500, seed=1), 300, flow=70.0).reverse().write_csv("new.csv")
    assert "sensors: pressure, flow" in cli("fit", "history.csv", "--time", "time", "-o", "guard").out
    result = cli("score", "guard", "new.csv")
    assert "not in the order of 'time'" in result.err
    row = pl.read_csv(result.out.encode()).row(199, named=True)
    assert row["flow"] == 70 and row["is_anomaly"] and row["reasons"].startswith("flow")


def test_a_killed_run_leaves_no_output(fitted):
    pl.concat([orders(2000)] * 200).write_csv("large.csv")
    process = subprocess.Popen([sys.executable, "-m", "rangead", "score", "guard", "large.csv", "-o", "out.csv"])
    while not any(path.stat().st_size for path in Path().glob(".out.csv*")):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert not Path("out.csv").exists()


def test_help_loads_nothing_heavy():
    assert (
        python("import rangead.cli.main, sys; print({'torch', 'numba', 'numpy', 'polars'} & set(sys.modules))")
        == "set()\n"
    )


def test_demo(cli):
    assert "the unseen digit" in cli("demo").out
    assert Path("rangead-demo.html").read_text().count("<img") == 48


def test_another_rate_with_no_refit(cli, fitted):
    orders(2000, seed=2).write_csv("more.csv")
    saved = Path("guard").read_bytes()
    summary = json.loads(cli("score", "guard", "more.csv", "-o", "out.csv", "--json", "--false-alarm-rate", 0.1).out)
    out = pl.read_csv("out.csv")
    assert summary["false_alarm_rate"] == 0.1 and 120 < summary["anomalies"] < 280
    assert out["is_anomaly"].equals(out["p_value"] <= 0.100001) and out["is_anomaly"].equals(
        out["reasons"].is_not_null()
    )
    assert Path("guard").read_bytes() == saved
    assert "needs 9,999 calibration rows" in cli("score", "guard", "more.csv", "--false-alarm-rate", 1e-4, code=1).err
    assert "false_alarm_rate must be" in cli("score", "guard", "more.csv", "--false-alarm-rate", 5, code=1).err


def test_known_anomalies_and_evaluate(cli):
    orders(1500).write_csv("normal.csv")
    orders(500, seed=1).write_csv("more.csv")
    bad = orders(6000, seed=2).filter(pl.col("quantity") > 6, city="Lyon", express=True)
    bad[:10, ::-1].write_csv("known.csv", separator=";", decimal_comma=True)
    bad[10:].write_csv("bad.csv")
    caught = []
    for told in ((), ("--anomalies", "known.csv")):
        cli("fit", "normal.csv", "-o", "guard", "--false-alarm-rate", 0.05, *told)
        found = json.loads(cli("evaluate", "guard", "more.csv", "--anomalies", "bad.csv", "--json").out)
        assert found["false_alarms"]["share"] < 0.09
        caught.append(found["anomalies"]["share"])
    assert caught[0] < 0.3 and caught[1] > 0.7
    assert "a typo" in cli("evaluate", "guard", "more.csv").out
    assert "is an input" in cli("fit", "normal.csv", "-o", "known.csv", "--anomalies", "known.csv", code=1).err
    bad.drop("price").write_csv("known.csv")
    assert "'price'" in cli("fit", "normal.csv", "-o", "guard", "--anomalies", "known.csv", code=1).err
