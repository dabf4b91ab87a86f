import copy

import numpy as np
import polars as pl
import pytest
from samples import changed, on_days, store, stores, where

import rangead

SMALL = pl.col("store") == "S50"


@pytest.fixture(scope="module")
def guard():
    return rangead.SeriesDetector("time", by="store").fit(stores(35))


@pytest.fixture
def later():
    return stores(14, 1, 35)


def test_each_machine_is_judged_against_its_own_level(guard, later):
    assert guard.report(later).is_anomaly.mean() < 0.02
    grown = where(later, SMALL & on_days(38), sales=4 * pl.col("sales"))  # as much as the next store sells
    flagged = grown.filter(guard.report(grown).is_anomaly)
    assert len(flagged.filter(SMALL & on_days(38))) >= 22 and len(flagged.filter(~SMALL)) < 14


def test_scores_depend_on_no_order_no_spelling_and_no_other_machine(guard, later, tmp_path):
    whole, order = guard.report(later).score, np.random.default_rng(0).permutation(len(later))
    with pytest.warns(UserWarning, match="not in the order"):
        assert guard.report(later[order]).score.tolist() == whole[order].tolist()
    alone = later.filter(SMALL).with_columns(store=pl.lit(" s50"))
    assert guard.report(alone).score.tolist() == whole[::3].tolist()
    guard.save(tmp_path / "guard")
    loaded = rangead.load(tmp_path / "guard")
    assert loaded.by == "store" and "'S50', 'S200', 'S800'" in loaded.summary()
    assert [loaded.update(row).score[0] for row in later.iter_rows(named=True)] == whole.tolist()


def test_a_row_without_a_machine_is_refused(guard, later):
    with pytest.raises(ValueError, match="Row 1 has nothing in 'store'"):
        guard.report(where(later, SMALL, store=pl.lit(" ")))
    with pytest.raises(ValueError, match="nothing in 'store'"):
        guard.update(later.row(0, named=True) | {"store": None})


def test_a_new_machine_is_scored_from_the_fleet_until_it_is_added(guard):
    guard, new = copy.deepcopy(guard), stores(14, 2, 28, [120])
    warm, busy = (
        where(new, on_days(38), fridge=pl.col("fridge") + 2),
        where(new, on_days(38), sales=1.5 * pl.col("sales")),
    )
    with pytest.warns(UserWarning, match="New machines .* 'S120'"):
        assert guard.report(new).is_anomaly.mean() < 0.02 and guard.report(warm).is_anomaly[240:264].all()
    guard.partial_fit(stores(28, 3, 0, [120]))
    assert guard.report(new).is_anomaly.mean() < 0.03 and guard.report(busy).is_anomaly[240:264].mean() > 0.5


@pytest.mark.parametrize("change", ["same stamps", "numbered", "one after another", "taking turns"])
def test_several_machines_without_by_are_refused_with_the_column_named(change):
    log = stores(10)
    log = {
        "numbered": log.with_columns(pl.col("store").str.slice(1).cast(int)),
        "one after another": log.sort("store", maintain_order=True),
        "taking turns": log.with_columns(pl.col("time") + pl.duration(seconds=pl.col("store").rank("dense"))),
    }.get(change, log)
    with pytest.raises(ValueError, match=r"'store' names 3 of them\. Fit with --by 'store'"):
        rangead.SeriesDetector("time").fit(log)


@pytest.mark.filterwarnings("ignore:Left out column")
def test_a_state_or_a_weekday_is_no_machine_and_a_mixed_log_is_not_scored():
    log = store(10).with_columns(mode=pl.int_range(240) // 7 % 2 == 0, day=pl.col("time").dt.strftime("%a"))
    guard = rangead.SeriesDetector("time").fit(log.with_columns(pl.col("mode").cast(str)))
    with pytest.raises(ValueError, match="'store' names 3"):
        guard.report(stores(3))


def test_incidents_say_who_when_and_what_was_expected(guard, later):
    assert guard.incidents(later).is_empty()
    large, spike = pl.col("store") == "S800", on_days(37) & (pl.col("time").dt.hour() == 7)
    log = where(later, SMALL & spike, fridge=6.5)
    log = where(log, SMALL & on_days(42, 43), fridge=4.1)
    log = where(log, large & on_days(44, 60), sales=1.5 * pl.col("sales"))
    log = log.filter(~(large & on_days(39)), ~((pl.col("store") == "S200") & on_days(47, 60)))
    found = guard.incidents(log)
    assert found.select("who", "kind").rows() == [
        ("S50", "anomaly"), ("S800", "silence"), ("S50", "stuck"), ("S800", "anomaly"), ("S200", "silence"),
    ]  # fmt: skip
    hours = found.select((pl.col("start", "end") - pl.datetime(2024, 1, 1)).dt.total_hours()).to_numpy()
    expected = 24 * np.array([[37, 37], [39, 40], [42, 44], [44, 49], [47, 49]]) + [
        [7, 7],
        [-1, 0],
        [0, -1],
        [0, -1],
        [-1, -1],
    ]
    assert (abs(hours - expected) <= [[0], [0], [3], [4], [0]]).all()
    low, high = map(float, found["sensors"].str.extract_groups(r"^fridge = 6\.5 \(\D+(.*) to ([\d.]+)")[0].values())
    assert 3.2 < low < 3.7 and 4.3 < high < 4.8 and found["sensors"][3].startswith("sales = ")
    assert found["peak"][0] > guard.threshold and found["peak"].null_count() == 2


def test_a_machine_that_never_reports_is_silent_unless_the_log_is_of_one_machine(guard, later):
    assert guard.incidents(later.filter(~SMALL)).select("who", "kind").rows() == [("S50", "silence")]
    assert guard.incidents(later.filter(SMALL)).is_empty()
    assert guard.incidents(later[:0])["kind"].to_list() == ["silence"]


def test_a_log_in_pieces_gives_what_it_gives_whole(guard, cli, monkeypatch):
    log = where(stores(60, 4, 35), SMALL & on_days(50, 70), sales=2 * pl.col("sales"))
    guard.save("guard")
    monkeypatch.setattr("rangead.series.stream.PIECE_CELLS", 1)
    for name, rows in (("sorted", log), ("reversed", log.reverse())):
        for index, part in enumerate(rows.iter_slices(300)):
            part.write_csv(f"{name} {index:02}.csv")
        cli("score", "guard", f"{name}*.csv", "-o", "out.parquet", "--incidents", "incidents.parquet")
        with pytest.warns(UserWarning) if name == "reversed" else np.errstate():
            assert pl.read_parquet("out.parquet")["score"].to_list() == guard.report(rows).score.tolist()
        found, whole = pl.read_parquet("incidents.parquet"), guard.incidents(log)
        assert len(whole) == 1 and found.drop("peak", "sensors").equals(whole.drop("peak", "sensors"))


def test_a_fault_in_a_later_piece_has_its_own_row_number(guard, later, cli, monkeypatch):
    guard.save("guard")
    monkeypatch.setattr("rangead.series.stream.PIECE_CELLS", 1)
    for index, part in enumerate(changed(later, 900, time="noon").iter_slices(300)):
        part.write_csv(f"{index}.csv")
    assert "Row 901 has 'noon'" in cli("score", "guard", "*.csv", code=1).err


def test_without_a_time_each_machine_counts_its_own_steps():
    def arriving(log):
        """Each machine's rows stay in order, and come in bursts."""
        return log.sort(pl.col("time").dt.date(), "store", maintain_order=True).drop("time")

    guard, later = rangead.SeriesDetector(by="store", keep=["store"]).fit(arriving(stores(28))), stores(7, 1, 28)
    flagged = guard.report(arriving(later))
    assert sorted(flagged.score) == sorted(guard.report(later.drop("time")).score) and flagged.is_anomaly.mean() < 0.03
    found = guard.incidents(arriving(where(later, SMALL & on_days(33) & (pl.col("time").dt.hour() == 7), fridge=9.0)))
    assert found.select("who", "start", "end").rows() == [("S50", 127, 127)]
