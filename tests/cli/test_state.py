"""Daily jobs."""

import json
from pathlib import Path

import polars as pl
import pytest
from samples import on_days, orders, stores, where

import rangead

STATE = ("--state", "state")


@pytest.fixture(scope="module")
def guard():
    return rangead.SeriesDetector("time", by="store").fit(stores(28))


@pytest.fixture
def score(cli, guard):
    guard.save("guard")

    def run(rows, *options, code=0):
        rows.write_csv("today.csv")
        told = cli("score", "guard", "today.csv", "-o", "out.parquet", *STATE, *options, code=code).err
        return pl.read_parquet("out.parquet")["score"].to_list(), told

    return run


def test_day_by_day_gives_the_scores_of_one_run_although_files_come_twice(score, guard):
    log = stores(8, 1, 28)
    whole = guard.report(log).score.reshape(8, -1).tolist()
    for day, rows in enumerate(log.iter_slices(72)):
        for _ in range(1 + day % 3):
            assert score(rows)[0] == whole[day]
        if day == 6:
            before = Path("state").read_bytes()
            assert "start afresh" in score(log[-600:][:9].with_columns(pl.col("time") - pl.duration(days=9)))[1]
            assert len(Path("state").read_bytes()) == len(before)


def test_a_file_may_overlap_the_one_before(score, guard):
    log = stores(12, 1, 28)
    score(log[: 72 * 9])
    assert score(log[72 * 9 - 3 :])[0] == pytest.approx(guard.report(log).score[72 * 9 - 3 :].tolist())


def test_a_missing_day_and_a_missing_machine_are_incidents(score):
    log = stores(4, 1, 28)
    assert "Silence" not in score(log.filter(on_days(28)))[1]
    told = score(
        log.filter(on_days(30), pl.col("store") != "S50"), "--incidents", "found.csv", "--fail-on-anomaly", code=3
    )[1]
    assert "no readings from 'S200' between 2024-01-29 23:00 and 2024-01-31 00:00" in told
    found = pl.read_csv("found.csv", try_parse_dates=True)
    assert found.select("who", pl.col("end").dt.hour()).rows() == [("S200", 0), ("S50", 23), ("S800", 0)]
    assert "there are no rows" in score(log[:0], "--fail-on-anomaly", code=3)[1]


def test_a_lasting_change_keeps_its_start_from_day_to_day(score):
    log, starts = where(stores(5, 1, 28), on_days(30, 40) & (pl.col("store") == "S50"), fridge=pl.col("fridge") + 2), []
    for day in (28, 29, 30, 31, 31, 32):
        score(log.filter(on_days(day)), "--incidents", "found.parquet")
        starts.append(pl.read_parquet("found.parquet")["start"].dt.strftime("%d %H").to_list())
    assert starts == [[], [], *[["31 00"]] * 4]


def test_a_run_that_fails_leaves_the_state_and_no_other_file_is_taken_for_one(score, cli):
    score(stores(1, 1, 28))
    before = Path("state").read_bytes()
    score(stores(1, 1, 29).drop("fridge"), code=1)
    assert Path("state").read_bytes() == before
    rangead.RangeAD().fit(stores(9)["sales", "fridge"]).save("table")
    assert "is the state of a series" in cli("score", "table", "today.csv", *STATE, code=1).err
    assert "not the state of a job" in cli("score", "guard", "today.csv", "--state", "table", code=1).err
    assert "is an input" in cli("score", "guard", "today.csv", "--state", "guard", code=1).err
    assert "different files" in cli("score", "guard", "today.csv", "-o", "state", *STATE, code=2).err
    assert "guard of a series" in cli("score", "table", "today.csv", "--incidents", "x.csv", code=1).err


def test_a_tables_drift_alarm_goes_on_and_counts_no_file_twice(cli):
    orders().write_csv("normal.csv")
    cli("fit", "normal.csv", "-o", "guard")
    days = [orders(250, seed=1), orders(250, seed=2), orders(250, seed=3).with_columns(pl.col("total") * 2)]
    for day in (0, 1, 0, 2):
        days[day].write_csv("today.csv")
        drift = json.loads(cli("score", "guard", "today.csv", "-o", "out.csv", "--json", *STATE).out)["drift"]
        assert bool(drift) == (day == 2)
    assert 480 <= drift["since"] <= 520
