"""The same table, as people save and type it."""

from pathlib import Path

import polars as pl
import pytest
from samples import orders

TABLE = orders(300).with_columns(pl.col("placed").dt.truncate("1m"))
CLEAN = TABLE.write_csv(datetime_format="%Y-%m-%d %H:%M:%S")
HEADER, BODY = CLEAN.split("\n", 1)


def with_total(form):
    return TABLE.with_columns(pl.col("total").map_elements(form, pl.String))


VARIANTS = {
    "semicolons and decimal commas": TABLE.write_csv(separator=";", decimal_comma=True),
    "tabs": TABLE.write_csv(separator="\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case": HEADER.upper().replace("_", " ") + "\n" + BODY,
    "cell case": CLEAN.replace("Lyon", " LYON").replace("true", "Yes").replace("false", "no"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,,,\n", 3) + "  \n",
    "title": "Orders, first quarter\n\n" + CLEAN,
    "padded title": "Orders,,,,,,,,\n,,,,,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + TABLE.write_csv(separator=";"),
    "missing as words": TABLE.write_csv(null_value="N/A"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spreadsheet day numbers": TABLE.with_columns(pl.col("placed").dt.epoch("s") / 86_400 + 25_569).write_csv(),
    "all quoted": TABLE.write_csv(quote_style="always"),
    "currency": with_total("${:,.2f}".format).write_csv(),
    "grouped by points": with_total(lambda total: f"{total:_.2f} €".replace(".", ",").replace("_", ".")).write_csv(
        separator=";", decimal_comma=True
    ),
} | {
    form: TABLE.with_columns(pl.col("placed").dt.strftime(form)).write_csv()
    for form in (
        "%d.%m.%Y %H:%M",
        "%-m/%-d/%y %-I:%M %p",
        "%d %b %Y %H:%M",
        "%A, %B %-d, %Y %H:%M",
        "%Y/%m/%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
    )
}


def scores(cli, *words):
    cli("score", *words, "-o", "out.parquet")
    return pl.read_parquet("out.parquet")["score"].to_list()


@pytest.fixture(scope="module")
def fitted_once():
    return {}


@pytest.fixture
def expected(cli, fitted_once):
    Path("clean.csv").write_text(CLEAN)
    if not fitted_once:
        cli("fit", "clean.csv", "-o", "guard")
        fitted_once.update(guard=Path("guard").read_bytes(), scores=scores(cli, "guard", "clean.csv"))
    Path("guard").write_bytes(fitted_once["guard"])
    return fitted_once["scores"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_scores_whether_fitted_or_scored(cli, expected, variant):
    Path("other.csv").write_bytes(VARIANTS[variant].encode())
    assert scores(cli, "guard", "other.csv") == expected
    cli("fit", "other.csv", "-o", "other")
    assert scores(cli, "other", "clean.csv") == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(cli, expected, encoding):
    Path("other.csv").write_text(CLEAN, encoding)
    assert "--encoding" in cli("score", "guard", "other.csv", code=1).err
    assert scores(cli, "guard", "other.csv", "--encoding", encoding) == expected


def test_a_row_of_totals_is_not_normal_data(cli, expected):
    Path("other.csv").write_text(CLEAN + "Total,,,,1400,50000,230000,,\n")
    assert "it sums up the others" in cli("fit", "other.csv", "-o", "other").err
    assert scores(cli, "other", "clean.csv") == expected


def test_an_ambiguous_date_is_not_guessed(cli, expected):
    TABLE[:30].write_csv("other.csv", datetime_format="%d/%m/%Y %H:%M")
    assert "--day-first" in cli("score", "guard", "other.csv", code=1).err
    assert scores(cli, "guard", "other.csv", "--day-first") == expected[:30]


def test_an_ambiguous_number_is_not_guessed(cli):
    Path("other.csv").write_text("a;b\n" + "".join(f"{i % 7 + 1}.{i * 37 % 900 + 100};x\n" for i in range(50)))
    assert "--decimal" in cli("fit", "other.csv", "-o", "guard", code=1).err
    assert "Columns (number): a" in cli("fit", "other.csv", "-o", "guard", "--decimal", ",").out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + "1,2,3\n", "line 302 has 3 cells"),
        (CLEAN.replace("price", "total", 1), "2 columns called 'total'"),
        (BODY, "no header"),
        (CLEAN.replace(",call", ',"call', 1).replace('"New York, NY"', "NY"), "never closed"),
    ],
    ids=["empty", "ragged", "repeated", "headless", "open quote"],
)
def test_unreadable_files_name_the_cause(cli, content, message):
    Path("bad.csv").write_text(content)
    assert message in cli("fit", "bad.csv", "-o", "guard", code=1).err
