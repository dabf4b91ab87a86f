"""Twelve servers as one long table, against a guard for each; and the incidents of a taxi log."""

import numpy as np
import polars as pl

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import Row, mean_of, metrics
from benchmarks.table_tasks import files

FIVE_MINUTES = np.timedelta64(300_000, "ms")


def servers(run: Run) -> list[pl.DataFrame]:
    """The data has no stamps, so its steps are given some, five minutes apart."""
    tables = []
    for path in files(run, "series/asd"):
        server = np.load(path)
        readings, start = np.vstack([server["train"], server["test"]]), len(server["train"])
        table = pl.DataFrame(readings).with_columns(
            time=np.datetime64("2024-01-01") + FIVE_MINUTES * np.arange(len(readings)),
            server=pl.lit(path.stem),
            later=pl.int_range(len(readings)) >= start,
            odd=np.append(np.zeros(start, bool), server["y"] > 0),
        )
        tables.append(table)
    return tables


def judged(tables: list[pl.DataFrame], by: str | None, seed: int, new: str | None = None) -> dict[str, Row]:
    """One guard's results on each of these servers. It is not fitted on the `new` one."""
    log, ignored = pl.concat(tables).sort("time", maintain_order=True), ["later", "odd", *["server"] * (not by)]
    history = log.filter(~pl.col("later"), pl.col("server") != (new or ""))
    guard = rangead.SeriesDetector("time", by=by, ignore=ignored, seed=seed).fit(history)
    log = log.filter(server=new) if new else log
    later = log.with_columns(score=guard.report(log).score).filter("later")
    return {
        name: metrics(rows.filter(~pl.col("odd"))["score"], rows.filter("odd")["score"], guard.threshold)
        for (name,), rows in later.group_by("server")
    }


def taxi_incidents(table: pl.DataFrame, seed: int) -> list[int]:
    """Fitted on the first 15%: the labelled events that an incident overlaps, and all incidents."""
    log, start = table.drop("anomaly"), int(0.15 * len(table))
    time = pl.col(log.columns[0])
    incidents = rangead.SeriesDetector(log.columns[0], seed=seed).fit(log[:start]).incidents(log[start:])
    events = table.with_columns(event=pl.col("anomaly").rle_id()).filter(pl.col("anomaly") > 0).group_by("event")
    spans = events.agg(first=time.min(), last=time.max()).select("first", "last").rows()
    found = sum(((incidents["start"] <= last) & (incidents["end"] >= first)).any() for first, last in spans)
    return [len(spans), found, len(incidents)]


def main(run: Run) -> None:
    tables = servers(run)
    ways = {
        "one guard, with `by`": lambda seed: judged(tables, "server", seed),
        "a guard for each": lambda seed: {name: row for t in tables for name, row in judged([t], None, seed).items()},
    }
    results = {
        way: [run.cached(("fleet", way, seed), judge, seed) for seed in run.seeds] for way, judge in ways.items()
    }
    for half in run.halves:
        names = [table["server"][0] for its_half, table in run.halved(tables) if its_half == half]
        means = {way: mean_of(each[name] for each in found if each for name in names) for way, found in results.items()}
        unseen = (run.cached(("fleet", "new", name), judged, tables, "server", 0, name) for name in names)
        means["as a new machine (one seed)"] = mean_of(row for each in unseen if each for row in each.values())
        rows = [[way, *row.values()] for way, row in means.items() if row]
        show(f"A fleet, {half} half", ["", "caught at 1%", "AUROC", "own threshold: caught", "false alarms"], rows)
    taxi = pl.read_csv(run.data / "series" / "nab" / "nyc_taxi.csv", try_parse_dates=True)
    counts = [[seed, *(run.cached(("taxi incidents", seed), taxi_incidents, taxi, seed) or ())] for seed in run.seeds]
    show("Incidents of nyc_taxi", ["seed", "labelled events", "found", "incidents"], counts)
