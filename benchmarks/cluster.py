"""Rows per second on a local Ray, and the size of what a fit's shards send."""

import rangead
from benchmarks.harness import Run, show
from benchmarks.speed_tables import numbers, write_rows
from benchmarks.timing import once
from rangead.fitting.shard import MOST_ROWS, SAMPLE_BYTES


def measure(run: Run) -> list[list]:
    import polars as pl
    import ray

    from rangead.integrations.ray import score, start

    start()
    ray.data.DataContext.get_current().enable_progress_bars = False
    detector, results = rangead.RangeAD(random_state=0).fit(pl.DataFrame(numbers(5000, 10))), []
    for rows in (10**5,) if run.quick else (10**6, 10**7):
        path = write_rows(run.path("speed", "files", f"{rows}", suffix=".parquet"), rows)
        dataset = ray.data.read_parquet(str(path), override_num_blocks=24).materialize()
        times = [once(score(detector, dataset, workers=count).materialize)[0] for count in (1, 2)]
        seconds, fitted = once(rangead.RangeAD(random_state=0).fit, dataset)
        results.append([f"{rows:,}", *(f"{rows / taken:,.0f}" for taken in (*times, seconds))])
    state = min(MOST_ROWS * 4 * fitted.detector.layout.size, SAMPLE_BYTES)
    return [[*row, f"{state / 1e6:.0f} MB"] for row in results]


def main(run: Run) -> None:
    show(
        "Ray, rows a second",
        ["rows", "scoring, 1 worker", "scoring, 2 workers", "fitting, 2 shards", "a full state"],
        run.cached(("speed", "cluster"), measure, run) or [],
    )
