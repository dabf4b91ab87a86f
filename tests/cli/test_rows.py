"""Every line of a file is a header, a title, a blank or a scored row."""

import csv
import decimal
import gzip
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import orders, sensors

NORMAL = pl.DataFrame(np.random.default_rng(0).normal(size=(600, 2)).round(3), ["a", "b"])
ODD = "999,999,x\n" * 1000


@pytest.fixture
def score(cli):
    """The summary of scoring these files, or this text, with a guard of the columns a and b."""
    NORMAL.write_csv("normal.csv")
    cli("fit", "normal.csv", "-o", "guard")

    def run(*words, text=None, code=0):
        if text is not None:
            Path("new.csv").write_bytes(text.encode())
        result = cli("score", "guard", *(["new.csv"] if text else []), *words, "-o", "out.parquet", "--json", code=code)
        return result.err if code else json.loads(result.out)

    return run


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b,note\n0,0,ok\n0,0,"big box\n' + ODD + "0,0,ok", "line 3 is never closed"),
        ('a,b,note\n0,0,"big box\n' + ODD + '0,0,a 5" nail\n0,0,ok\n', "line 2 is never closed"),
        ('a,b,note\n\n0,0,"big\n999,999,5"\n', "line 3 is never closed"),
        ('a,b,"note\n' + ODD + '0,0,5"\n0,0,ok\n', "line 1 is never closed"),
        ("a,b,note\n" + "0,0,ok\n" * 5000 + '0,0,"big\n' + ODD * 300, "line 5,002 is never closed"),
        ("a,b,note\n0,0,ok\n0,0," + "z" * 3_000_000 + "\n" + ODD, "line 3 is over 1 MB"),
        ("a,B2,note\n" + ODD[:1000] + "a,b,note\n0,0,ok\n", "on line 2, this looks like a row"),
        ("a,b,note\n" + ODD * 2 + "b,a,note\n0,0,ok\n", "a second header"),
        ("a,b,note\n" + ODD + "0,0\n", "line 1,002 has 2 cells"),
    ],
    ids=range(9),
)
def test_doubtful_files_are_refused_with_the_line(score, text, message, separator):
    assert message in score(text=text.replace(",", separator), code=1)
    assert not Path("out.parquet").exists()


def test_a_long_first_row_hides_nothing(score):
    assert score(text="a,b,note\n0,0," + "z" * 1_040_000 + "\n" + ODD)["anomalies"] == 1000


def test_cells_that_span_lines(score):
    assert score(text='a,b,note\n0,0,"Dear Jo,\nred, green, or blue?"\n0,0,ok\n')["rows"] == 2
    assert score("--multiline", text='a,b,note\n0,0,"sizes:\n1,2,3"\n0,0,ok\n')["rows"] == 2


def test_the_summary_counts_what_is_not_a_row(cli, score):
    summary = score(text="Report\n\na,b\n[m],deg C\n0,0\n\n,\n  \nA,B\n0,0\nERR,ERR\n")
    assert (summary["rows"], summary["anomalies"]) == (3, 1)
    assert summary["passed_over"] == {"title": 1, "blank": 4, "units": 1, "repeated header": 1}
    assert "Passed over 7 lines" in cli("score", "guard", "new.csv").err
    assert score(text="a,b\nERR,ERR\n0,0\n0,1\n")["anomalies"] == 1
    assert score("--skip-lines", 2, text="7,7\n7,7\na,b\n0,0\n")["passed_over"] == {"title": 2}


NOTES = st.text(st.sampled_from('ab1 ,;"\n\t'), max_size=6)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(NOTES, st.sampled_from(["quoted", "quoted", "bare", "after a blank"])), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "Sales report", '"Sales, north"\n', "Exported\n2024-01-01"]),
    st.integers(0, 2),
)
def test_any_table_is_scored_whole_or_refused(score, rows, separator, end, title, place):
    def line(cells, note, quoting=csv.QUOTE_MINIMAL):
        csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerow(
            [*cells[:place], note, *cells[place:]]
        )
        return text.getvalue()[:-2]

    lines = [title] * bool(title) + [line(["a", "b"], "note")]
    for number, (note, style) in enumerate(rows):
        lines += [""] * (style == "after a blank")
        cells = [f"{100 + number}", "0"]
        # A bare note is what a careless program writes: its quotes are not escaped.
        bare = separator.join([*cells[:place], note.replace("\n", " "), *cells[place:]])
        lines.append(bare if style == "bare" else line(cells, note, csv.QUOTE_ALL * (number % 2)))
    try:
        score(text=end.join(lines) + end)
    except AssertionError as refusal:
        assert "error: Cannot read new.csv" in str(refusal) or "error: Missing column" in str(refusal)
        assert any(style == "bare" or "\n" in note for note, style in rows)
    else:
        assert pl.read_parquet("out.parquet")["a"].to_list() == [f"{100 + number}" for number in range(len(rows))]


@pytest.mark.parametrize("first", ["0.5", "small"])
def test_a_header_with_many_blank_names_is_the_header(cli, first):
    Path("data.csv").write_text("amount,city,kind,,,\n" + f"{first},NY,s,red,u,p\n{first},LA,t,green,v,q\n" * 50)
    assert list(json.loads(cli("fit", "data.csv", "-o", "guard", "--json").out)["columns"])[:2] == ["amount", "city"]


@pytest.mark.parametrize("units", [",bar,l/min\n", '"TS","kPa","m3/h"\n"","Min","Avg"\n', "(UTC),[bar],[whatever]\n"])
def test_units_under_the_header(cli, units):
    header, body = sensors(600).write_csv().split("\n", 1)
    Path("plain.csv").write_text(f"{header}\n{body}")
    Path("units.csv").write_text(f'"TOA5","Orchard","CR300","5521","771"\n{header}\n{units}{body}')
    plain, with_units = (cli("fit", f"{name}.csv", "--time", "time", "-o", "guard").out for name in ("plain", "units"))
    assert plain == with_units


def test_everyday_inputs(cli, score, monkeypatch):
    table, expected = NORMAL * 1.5, []
    text = table.write_csv().encode()
    Path("plain.csv").write_bytes(text)
    Path("a.csv.gz").write_bytes(gzip.compress(text))
    Path("a.csv.zst").write_bytes(pa.compress(text, "zstd", asbytes=True))
    table.write_ndjson("a.jsonl")
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    table.write_ndjson("lines.csv")
    table[:250].write_csv("part1.csv")
    table[250:, ::-1].rename(str.upper).write_csv("part2.csv")
    table.write_csv("bare.csv", include_header=False)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(text))))
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[text], daemon=True).start()
    files = ["plain.csv", "a.csv.gz", "a.csv.zst", "a.jsonl", "a.jsonl.gz", "lines.csv", "part*.csv", "-", "pipe"]
    for words in [*files, "part1.csv part2.csv", "bare.csv --no-header"]:
        score(*words.split())
        expected = expected or pl.read_parquet("out.parquet")["score"].to_list()
        assert pl.read_parquet("out.parquet")["score"].to_list() == expected, words
    assert "Columns (number): x0, x1" in cli("fit", "bare.csv", "--no-header", "-o", "other").out
    assert cli("fit", "a.jsonl", "-o", "other").out == cli("fit", "part*.csv", "-o", "other").out


@pytest.mark.parametrize(("text", "name"), [('[\n {"a": 1, "b": 2}\n]', "JSON"), ("<?xml version='1.0'?><a/>", "XML")])
def test_a_file_of_another_kind_is_refused_by_name(score, text, name):
    assert f"it is {name}." in score(text=text, code=1)


def test_a_folder_of_parquet_follows_arrows_conventions(cli):
    table = orders()
    for (city,), part in table.partition_by("city", as_dict=True, include_key=False).items():
        for folder in (f"data/city={city.replace(',', '%2C')}", "data/_temporary/0"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            part.write_parquet(f"{folder}/part-0.parquet")
    Path("data/._part-0.parquet").write_text("a Mac's notes")
    Path("data/_SUCCESS").touch()
    assert "city" in json.loads(cli("fit", "data", "-o", "guard", "--json").out)["columns"]
    cli("score", "guard", "data", "-o", "out.parquet")
    assert pl.read_parquet("out.parquet").sort("order_id")["city"].to_list() == table["city"].to_list()


def test_a_cell_means_the_same_in_every_format(cli):
    table = orders()["placed", "price"].with_columns(pl.col("placed").dt.truncate("1m"))
    table.with_columns(pl.col("placed").dt.strftime("%F %T+05:30")).write_csv("text.csv")
    stamps = (table["placed"].dt.offset_by("-5h30m").to_arrow()).cast(pa.timestamp("us", "+05:30"))
    prices = pa.array([decimal.Decimal(f"{price:.2f}") for price in table["price"]], pa.decimal256(50, 2))
    pq.write_table(pa.table({"placed": stamps, "price": prices}), "typed.parquet")
    book = openpyxl.Workbook()
    for row in (["placed", "price"], ["2024-01-03 10:00", "#DIV/0!"]):
        book.active.append(row)
    book.save("error.xlsx")
    Path("error.csv").write_text("placed,price\n2024-01-03 10:00,#DIV/0!\n")
    cli("fit", "typed.parquet", "-o", "guard")
    for names in (("text.csv", "typed.parquet"), ("error.csv", "error.xlsx")):
        first, second = (pl.read_csv(cli("score", "guard", name).out.encode()) for name in names)
        assert first["score"].to_list() == second["score"].to_list()
    assert first["reasons"][0] == second["reasons"][0] == "price is missing (never missing in the normal rows)"


def test_a_sheet_too_wide_for_excel_is_refused(cli, score):
    Path("wide.csv").write_text("a,b," + ",".join(f"k{i}" for i in range(16_380)) + "\n999,0" + ",1" * 16_380 + "\n")
    assert "16,384 columns" in cli("score", "guard", "wide.csv", "-o", "out.xlsx", code=1).err
    assert not list(Path().glob("*out.xlsx*"))


def test_a_console_that_lacks_a_columns_letters(tmp_path):
    NORMAL.rename({"a": "温度"}).write_csv(tmp_path / "normal.csv")
    command = [sys.executable, "-m", "rangead", "fit", "normal.csv", "-o", "guard"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0 and rb"\u6e29\u5ea6" in done.stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx", "out.jsonl", "other"])
def test_a_full_disk_is_named(cli, score, monkeypatch, name):
    plain = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: plain(Path("/dev/full") if path.suffix == ".partial" else path, *a, **k)
    )
    words = ["fit", "normal.csv"] if name == "other" else ["score", "guard", "normal.csv"]
    assert f"Cannot write {name}: the disk is full" in cli(*words, "-o", name, code=1).err
