"""A series against kNN on the same windows, and long logs through the commands."""

from functools import partial

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from pyod.models.knn import KNN

import rangead
from benchmarks.harness import Run
from benchmarks.timing import duration, medians, once, process


def waves(steps: int, sensors: int) -> np.ndarray:
    random = np.random.default_rng(0)
    return np.sin(np.arange(steps)[:, None] / random.uniform(4, 12, sensors)) + random.normal(0, 0.1, (steps, sensors))


def windows(readings: np.ndarray, width: int, points: int) -> np.ndarray:
    """As the guard cuts them: means of `width` readings, less their own mean. All sensors stand side by side."""
    means = sliding_window_view(readings, width, axis=0).mean(axis=2)
    cut = sliding_window_view(means, width * (points - 1) + 1, axis=0)[:, :, ::width]
    return (cut - cut.mean(axis=2, keepdims=True)).reshape(len(cut), -1).astype(np.float32)


def against_knn(sensors: int, size: int) -> list:
    history, later = np.split(waves(2 * size, sensors), 2)
    guard = rangead.SeriesDetector().fit(history)  # and compiles the kernels
    seconds, _ = once(guard.fit, history)
    cuts = [(shapes.width, shapes.means.shape[2]) for shapes in guard.source.patterns.shapes]
    peers = [(KNN(n_neighbors=1).fit(windows(history, *cut)), windows(later, *cut)) for cut in cuts]
    samples = pl.DataFrame(later[:1000], [sensor.name for sensor in guard.source.sensors], orient="row").to_dicts()
    ours, theirs, hindsight = medians(
        partial(guard.report, later),
        lambda: [peer.decision_function(rows) for peer, rows in peers],
        partial(guard.report, later, hindsight=True),
    )
    (live,) = medians(lambda: list(map(guard.update, samples)))
    of_a_step = (
        duration(ours / size),
        f"{theirs / ours:.0f}×",
        duration(hindsight / size),
        duration(live / len(samples)),
    )
    return [sensors, duration(seconds), *of_a_step]


def steps(run: Run) -> list[list]:
    return [against_knn(sensors, 1000 if run.quick else 10_000) for sensors in (1, 7, 40)]


def logs(run: Run) -> list[list]:
    folder, usual, rows = run.path("speed", "files", "log").parent, 20_000 if run.quick else 1_000_000, []
    log, guard, output = folder / "log.csv", folder / "series", ["-o", folder / "out.csv"]

    def add(title: str, *words: object) -> None:
        seconds, megabytes = process("-m", "rangead", *words)
        rows.append([title, duration(seconds), f"{megabytes:.0f} MB"])

    for size in (usual // 10, usual, 10 * usual):
        pl.DataFrame(waves(size, 7).round(4)).with_row_index("time").write_csv(log)
        if size <= usual:
            add(f"`rangead fit --time`, {size:,} steps", "fit", log, "--time", "time", "-o", guard)
        add(f"`rangead score`, {size:,} steps", "score", guard, log, *output)
    machines, step = usual // 1000, pl.int_range(pl.len())
    fleet = pl.DataFrame(waves(usual, 7).round(4)).with_columns(time=step % 1000, machine=step // 1000)
    fleet.sort("time", maintain_order=True).write_csv(log)
    add(
        f"`rangead fit --by`, {machines:,} machines of 1,000 steps",
        "fit",
        log,
        "--time",
        "time",
        "--by",
        "machine",
        "-o",
        guard,
    )
    add("`rangead score`, the same", "score", guard, log, *output)
    state, incidents = folder / "state", folder / "incidents.csv"
    state.unlink(missing_ok=True)
    add(
        "The same with `--state` and `--incidents`",
        "score",
        guard,
        log,
        *output,
        "--state",
        state,
        "--incidents",
        incidents,
    )
    return rows
