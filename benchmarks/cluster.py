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
    ray.data.DataContext.get_current().enable_progress_bars = False
    detector, results = rangead.RangeAD(random_state=0).fit(pl.DataFrame(numbers(5000, 10))), []
    for rows in (10**5,) if run.quick else (10**6, 10**7):
        path = write_rows(run.path("speed", "files", f"{rows}", suffix=".parquet"), rows)
        dataset = ray.data.read_parquet(str(path), override_num_blocks=24).materialize()
        times = [once(score(detector, dataset, workers=count).materialize)[0] for count in (1, 2)]
        seconds, fitted = once(rangead.RangeAD(random_state=0).fit, dataset)
        results.append([f"{rows:,}", *(f"{rows / own:,.0f}" for own in (*times, seconds))])
    state = new_state(fitted.detector.taps, fitted.detector.settings)
    state.add(np.zeros((10**5, fitted.detector.layout.size), np.float32))
    return [[*own, f"{len(pickle.dumps(state)) / 1e6:.0f} MB"] for own in results]


def main(run: Run) -> None:
    show(
        "Ray, rows a second",
        ["rows", "scoring, 1 worker", "scoring, 2 workers", "fitting, 2 shards", "a full state"],
        run.cached(("speed", "cluster"), measure, run) or [],
    )
