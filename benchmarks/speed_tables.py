"""Tables, series and files: against the peers, and against ten times the input."""

import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import rangead
from benchmarks import plots
from benchmarks.harness import Run
from benchmarks.paper import EPOCHS, at_width
from benchmarks.speed_models import Table, mlp
from benchmarks.table_methods import OURS, PEERS, PYOD, pyod_detector
from benchmarks.table_tasks import tasks
from benchmarks.tables import compare
from benchmarks.timing import duration, medians, once, process

COLUMNS, TEST_ROWS = 50, 5386  # the means of the paper's tables
PYOD_SCRIPT = """
import sys, joblib, pandas
table = pandas.read_csv(sys.argv[2])
detector = joblib.load(sys.argv[1])
table["score"] = detector.decision_function(table.to_numpy())
table["is_anomaly"] = table["score"] > detector.threshold_
table.to_csv(sys.argv[3], index=False)
"""


def numbers(rows: int, columns: int = COLUMNS, seed: int = 0) -> np.ndarray:
    mixing = np.random.default_rng(0).normal(size=(columns, columns)) / columns**0.5
    return np.random.default_rng([1, seed]).normal(size=(rows, columns)) @ mixing


def estimator(run: Run) -> Table:
    train, test, rows = numbers(6000), numbers(TEST_ROWS, seed=1), []
    classes = train[:, :3].argmax(axis=1)

    def compare(title: str, ours: Callable, peers: dict[str, Callable], least: int = 3) -> None:
        our_time, *others = medians(ours, *peers.values(), seconds=1.5, least=least)
        rows.append(
            [
                title,
                duration(our_time),
                ", ".join(f"{name} {other / our_time:.1f}×" for name, other in zip(peers, others, strict=True)),
            ]
        )

    peers = {
        name: pyod_detector(name, COLUMNS, 0).fit(train[:5000]) for name in ("KNN", "AutoEncoder", "IForest", "HBOS")
    }
    for title, target in (("with y", classes[:5000]), ("without y", None)):
        detector = rangead.RangeAD(random_state=0).fit(train[:5000], target)
        for batch in (test, test[:1]):
            compare(
                f"`score_samples`, {len(batch):,} rows, {title}",
                partial(detector.score_samples, batch),
                {name: partial(peer.decision_function, batch) for name, peer in peers.items()},
            )
    large = numbers(20_000 if run.quick else 100_000)
    detector, knn = (
        rangead.RangeAD(random_state=0).fit(large, large[:, :3].argmax(axis=1)),
        pyod_detector("KNN", COLUMNS, 0).fit(large),
    )
    compare(
        f"the same, with y, after {len(large):,} training rows",
        partial(detector.score_samples, test),
        {"KNN": partial(knn.decision_function, test)},
    )
    compare(
        "`fit`, 6,000 rows, with y",
        lambda: rangead.RangeAD().fit(train, classes),
        {"AutoEncoder": lambda: pyod_detector("AutoEncoder", COLUMNS, 0).fit(train)},
        1,
    )

    # The paper's own measure: the check alone, given the activations of two hidden layers.
    checks = []
    for width in EPOCHS:
        activations = torch.randn(TEST_ROWS, 2 * width)
        checks.append(
            medians(
                partial(rangead.fit(torch.nn.Identity().eval(), activations, method="paper"), activations), seconds=1
            )[0]
        )
    fastest = pyod_detector("DeepSVDD", COLUMNS, 0).fit(train[:200])
    (peer,) = medians(partial(fastest.decision_function, test), seconds=1)
    rows.append(
        [
            '`"paper"`, the check alone, mean over widths',
            duration(np.mean(checks)),
            f"DeepSVDD {peer / np.mean(checks):.1f}×",
        ]
    )
    return rows


def paper_times(run: Run) -> Table:
    """Every method on the smallest of the paper's tables, for the plot of AUROC against time."""
    found = list(tasks(run, "paper tables"))
    methods = {"rangead": OURS["rangead"]} | {
        f"paper, width {width}": at_width(width, epochs) for width, epochs in EPOCHS.items()
    }
    methods |= {name: PEERS[name] for name in PYOD}
    results = compare(replace(run, only="^$"), "paper tables", found, methods)
    cached = results.means(results.tasks())
    small, points = sorted(found, key=lambda task: len(task.train))[:1], {}
    for name, method in methods.items():
        if name in cached:
            fits = [once(method, task.train, task.target, 0) for task in small]
            scoring = [
                medians(partial(scorer, task.normal), seconds=0.1, least=1)[0]
                for (_, scorer), task in zip(fits, small, strict=True)
            ]
            points[name] = (cached[name]["auroc"], np.mean(scoring), np.mean([taken for taken, _ in fits]))
    plots.times(run, points)
    return [[name, point[0], duration(point[1]), duration(point[2])] for name, point in points.items()]


def write_rows(path: Path, rows: int) -> Path:
    """Ten columns of numbers, as CSV or Parquet."""
    if not path.exists():
        parts = [
            pl.LazyFrame(numbers(min(rows, 10**6), 10, seed).round(4))
            for seed in range(rows, rows + max(1, rows // 10**6))
        ]
        getattr(pl.concat(parts), f"sink_{path.suffix[1:]}")(path)
    return path


def commands(run: Run) -> Table:
    import joblib

    folder, usual = run.path("speed", "files", "rows").parent, 10**5 if run.quick else 10**6
    normal, guard, rows = write_rows(folder / "normal.csv", 5000), folder / "guard", []

    def add(title: str, *words: object) -> None:
        seconds, megabytes = process(*words)
        rows.append([title, duration(seconds), f"{megabytes:.0f} MB"])

    add("`rangead --help`", "-m", "rangead", "--help")
    process("-m", "rangead", "fit", normal, "-o", guard)
    process("-m", "rangead", "score", guard, normal, "-o", folder / "out.csv")
    for suffix in ("csv", "parquet"):
        for size in (1, usual, 10 * usual):
            data = write_rows(folder / f"{size}.{suffix}", size)
            add(
                f"`rangead score`, {size:,} rows, {suffix}",
                "-m",
                "rangead",
                "score",
                guard,
                data,
                "-o",
                folder / f"out.{suffix}",
            )
        for size in (usual, 10 * usual):
            add(
                f"`rangead fit`, {size:,} rows, {suffix}",
                "-m",
                "rangead",
                "fit",
                folder / f"{size}.{suffix}",
                "-o",
                folder / "other",
            )
    for name in ("IForest", "KNN", "AutoEncoder"):
        joblib.dump(pyod_detector(name, 10, 0).fit(pl.read_csv(normal).to_numpy()), folder / "peer")
        data = folder / f"{usual}.csv"
        add(
            f"pandas and PyOD's {name}, {usual:,} rows, csv",
            "-c",
            PYOD_SCRIPT,
            folder / "peer",
            data,
            folder / "out.csv",
        )
    return rows


def scaling(run: Run) -> Table:
    """Time, and the peak of Python's and NumPy's memory, at one input, a usual number and ten times that."""
    folder, random = run.path("speed", "files", "rows").parent, np.random.default_rng(0)

    def frame(rows: int):
        return (
            pl.DataFrame(numbers(rows, 13, rows))
            .with_columns(city=random.choice(list("abcdefg"), rows), kind=random.choice(["x", "y"], rows))
            .to_pandas()
        )

    model, table = mlp(37, 333, 3).eval(), rangead.RangeAD().fit(frame(5000))
    monitor, series = (rangead.fit(model, numbers(3000, 37)), rangead.SeriesDetector().fit(numbers(5000, 7)))
    example, rows = torch.randn(2, 37), ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (example,), folder / "mlp.onnx", dynamic_shapes=rows, verbose=False)
    graph = rangead.fit(folder / "mlp.onnx", numbers(3000, 37))
    table.save(folder / "table")

    def by_sample(steps: np.ndarray) -> None:
        for step in steps.tolist():
            series.update(dict(zip((f"x{i}" for i in range(7)), step, strict=True)))

    calls = {
        "`Monitor.score`, MLP": (monitor.score, partial(numbers, columns=37), 10_000),
        "`Monitor.explain`, MLP": (monitor.explain, lambda rows: torch.randn(rows, 37), 100),
        "`OnnxMonitor.score`, MLP": (graph.score, partial(numbers, columns=37), 10_000),
        "`RangeAD.report`, pandas with categories": (table.report, frame, 10_000),
        "`RangeAD.fit`, the same": (rangead.RangeAD().fit, lambda rows: frame(max(rows, 100)), 5000),
        "`RangeAD.explain`": (table.explain, frame, 100),
        "`write_report`": (partial(rangead.write_report, folder / "page.html", table), frame, 10_000),
        "`SeriesDetector.fit`, 7 sensors": (
            rangead.SeriesDetector().fit,
            lambda rows: numbers(max(rows, 100), 7),
            5000,
        ),
        "`SeriesDetector.report`, 7 sensors": (series.report, partial(numbers, columns=7), 10_000),
        "`SeriesDetector.update`": (by_sample, partial(numbers, columns=7), 100),
        "`DriftAlarm.update`": (
            lambda report: rangead.DriftAlarm(table).update(report),
            lambda rows: table.report(frame(rows)),
            10_000,
        ),
    }
    rows = [
        [
            "`load`, a table guard",
            None,
            duration(medians(partial(rangead.load, folder / "table"), seconds=0.3)[0]),
            None,
            None,
            None,
        ]
    ]
    for title, (call, make, usual) in calls.items():
        inputs, peaks = [make(size) for size in (1, usual, 10 * usual)], []
        times = medians(partial(call, inputs[0]), seconds=0.3)
        # Ten usual calls against one large one, so that both meet the same caches and load.
        tenfold, large = medians(
            lambda call=call, given=inputs[1]: [call(given) for _ in range(10)], partial(call, inputs[2]), seconds=3
        )
        times += [tenfold / 10, large]
        for given in inputs[1:]:
            tracemalloc.start()
            call(given)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        rows.append(
            [
                title,
                f"{usual:,}",
                duration(times[0]),
                duration(times[1]),
                f"{times[2] / times[1]:.1f}×",
                f"{peaks[1] / peaks[0]:.1f}×",
            ]
        )
    return rows


def fit_memory(_: Run) -> Table:
    code = (
        "import sys, torch, rangead; from torch import nn;"
        "model = nn.Sequential(nn.Linear(37, 333), nn.ReLU(), nn.Linear(333, 3));"
        "rangead.fit(model.eval(), (torch.randn(1000, 37) for _ in range(int(sys.argv[1]))))"
    )
    results = {batches: process("-c", code, batches) for batches in (100, 1000)}
    return [
        [f"`rangead.fit`, MLP, {1000 * batches:,} rows", duration(cost[0]), f"{cost[1]:.0f} MB"]
        for batches, cost in results.items()
    ]
