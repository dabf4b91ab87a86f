"""Rows per second on a local Ray, and the size of what a fit's shards send."""

import pickle

import numpy as np

import rangead
from benchmarks.harness import Run, show
from benchmarks.speed_tables import numbers, write_rows
from benchmarks.timing import once


def measure(run: Run) -> list[list]:
    import polars as pl
    import ray

    from rangead.integrations.ray import new_state, score, start

    start()
    rows, results = 10**5 if run.quick else 3 * 10**6, []
    path = write_rows(run.path("speed", "files", f"{rows}", suffix=".parquet"), rows)
    dataset = ray.data.read_parquet(str(path), override_num_blocks=24).materialize()
    detector = rangead.RangeAD(random_state=0).fit(pl.DataFrame(numbers(5000, 10)))
    for workers in (1, 2):
        seconds, _ = once(score(detector, dataset, workers=workers).materialize)
        results.append(
            [
                f"scoring {rows:,} rows, {workers} worker{'s' * (workers > 1)}",
                f"{rows / seconds:,.0f} rows/s",
            ]
        )
    seconds, fitted = once(rangead.RangeAD(random_state=0).fit, dataset)
    results.append([f"fitting on {rows:,} rows, 2 shards", f"{rows / seconds:,.0f} rows/s"])
    state = new_state(fitted.detector.taps, fitted.detector.settings)
    state.add(np.zeros((10**5, fitted.detector.layout.size), np.float32))
    return [
        *results,
        ["a full state, merged or of one shard", f"{len(pickle.dumps(state)) / 1e6:.0f} MB"],
    ]


def main(run: Run) -> None:
    show(
        "Ray, a table of 10 columns, start-up of the actors included",
        ["", ""],
        run.cached(("speed", "cluster"), measure, run) or [],
    )
