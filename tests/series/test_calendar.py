"""Daily and weekly patterns, however the time is written."""

import re

import numpy as np
import polars as pl
import pytest
from samples import on_days, store, where

import rangead

TIME = pl.col("time")


@pytest.fixture(scope="module")
def guard():
    return rangead.SeriesDetector("time").fit(store(21))


@pytest.fixture
def dead_wednesday():
    """It sells as little as a Sunday does."""
    return where(store(14, 1, first_day=21), on_days(30), sales=0.45 * pl.col("sales"))


def test_three_weeks_teach_the_week_and_a_day_needs_no_others(guard, dead_wednesday):
    flags = guard.report(dead_wednesday).is_anomaly
    assert flags[216:240].mean() > 0.7 and flags[:216].mean() < 0.03
    assert guard.report(dead_wednesday[216:240]).is_anomaly.mean() > 0.7


def test_three_days_teach_the_day():
    guard = rangead.SeriesDetector("time").fit(store(5))
    later = store(2, 1, first_day=7)
    assert guard.report(later).is_anomaly.mean() < 0.1
    assert guard.report(later.with_columns(TIME + pl.duration(hours=12))).is_anomaly.mean() > 0.7


SPELLINGS = {
    "a date and a time": lambda log: log.with_columns(TIME.dt.strftime("%d.%m.%Y"), clock=TIME.dt.strftime("%H:%M")),
    "typed ones": lambda log: log.with_columns(TIME.dt.date(), clock=TIME.dt.time()),
    "seconds": lambda log: log.with_columns(TIME.dt.epoch("s")),
    "milliseconds": lambda log: log.with_columns(TIME.dt.epoch("ms").cast(str)),
    "nanoseconds": lambda log: log.with_columns(TIME.dt.epoch("ns")),
}


@pytest.mark.filterwarnings("ignore:The time is read")
@pytest.mark.parametrize(
    ("spelling", "time"),
    [*((name, "time") for name in SPELLINGS), ("a date and a time", "clock"), ("a date and a time", "Time, Clock")],
)
def test_any_spelling_of_the_time_gives_the_same_scores(guard, dead_wednesday, spelling, time):
    other, later = rangead.SeriesDetector(time).fit(SPELLINGS[spelling](store(21))), SPELLINGS[spelling](dead_wednesday)
    expected = guard.report(dead_wednesday).score.tolist()
    assert other.report(later).score.tolist() == expected
    assert [other.update(row).score[0] for row in later[:3].iter_rows(named=True)] == expected[:3]


def test_patterns_follow_the_local_clock_into_summer_time():
    def in_utc(log):
        local = TIME.dt.replace_time_zone("Europe/Berlin", non_existent="null")
        return log.with_columns(local.dt.epoch("s")).drop_nulls()

    history, summer = in_utc(store(28)), in_utc(store(14, 1, first_day=98))
    flagged = [
        rangead.SeriesDetector("time", timezone=zone).fit(history).report(summer) for zone in ("Europe/Berlin", None)
    ]
    assert flagged[0].is_anomaly.mean() < 0.03 and np.median(flagged[1].score) > 1.5 * np.median(flagged[0].score)


def test_reasons_are_in_the_users_units_and_notation_and_agree_with_their_value(guard, dead_wednesday):
    german = dead_wednesday.with_columns(pl.col("sales", "fridge").cast(str).str.replace(r"\.", ","))
    reasons = [reason for found in guard.explain(german) if found.is_anomaly for reason in found.columns]
    ranges = [(reason, ends) for reason in reasons if (ends := re.search(r"([\d,]+) to ([\d,]+)", reason.usual))]
    assert {reason.column for reason in reasons} <= {"sales", "fridge"} and len(ranges) > 15
    for reason, ends in ranges:
        value, low, high = (float(text.replace(",", ".")) for text in (reason.value, *ends.groups()))
        assert "." not in reason.usual and not low <= value <= high and 0 <= low < high < 250


@pytest.mark.parametrize(
    ("write", "cell", "pattern"),
    [
        (
            lambda value: f"{3000 * value - 1200:,.2f}".translate(str.maketrans(",.", ".,")),
            "-3.000",
            r"-1\.1\d\d to 1\.7\d\d",
        ),
        (lambda value: f"{value:.1%}", "250%", r"[\d.]+% to 9[\d.]+%"),
        (lambda value: f"{1e6 + value:.3f}", "1000002", r"1,000,000(\.0\d)? to 1,000,00(1|0\.9)"),
    ],
)
def test_a_tables_usual_range_is_written_as_its_cells_are(write, cell, pattern):
    rows = pl.DataFrame({"amount": list(map(write, np.random.default_rng(0).random(400)))})
    (reason,) = rangead.RangeAD(random_state=0).fit(rows).explain(pl.DataFrame({"amount": [cell]}))[0].columns
    assert re.match(f"usually {pattern}", reason.usual)


def test_a_table_calls_no_weekday_unusual_that_its_rows_have():
    sundays = store(7, 1, first_day=70).filter(on_days(76)).with_columns(pl.col("sales") / 0.45)
    reasons = [
        str(reason)
        for found in rangead.RangeAD(random_state=0).fit(store(70)).explain(sundays)
        for reason in found.columns
    ]
    assert reasons and not any("usually Monday" in reason for reason in reasons)
