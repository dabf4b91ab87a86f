"""Regressors, with the top tenth of the target held out as the anomaly."""

import numpy as np

import rangead
from benchmarks.harness import Run, show, show_suites
from benchmarks.table_methods import OURS
from benchmarks.table_tasks import Task, capped, files, split
from benchmarks.tables import compare, peers_for


def rejection(task: Task, targets: np.ndarray) -> list[float]:
    """The mean absolute error on all test rows and on the unflagged ones, and the share flagged."""
    detector = rangead.RangeAD(task="regression", false_alarm_rate=0.05, random_state=0).fit(
        task.train, task.target
    )
    rows = np.vstack([task.normal, task.anomalous])
    errors, flagged = (
        np.abs(detector.predict_target(rows) - targets) / task.target.std(),
        detector.report(rows).is_anomaly,
    )
    return [errors.mean(), errors[~flagged].mean(), flagged.mean()]


def as_classes(task: Task) -> Task:
    edges = np.quantile(task.target, [0.2, 0.4, 0.6, 0.8])
    return Task(
        task.name, task.train, np.searchsorted(edges, task.target), task.normal, task.anomalous
    )


def main(run: Run) -> None:
    found, errors = [], []
    for path in files(run, "regression"):
        table = np.load(path)
        rows, target = np.column_stack([table["X"], table["y"]]), table["y"].astype(float)
        high = target > np.quantile(target, 0.9)
        train, test = split(np.flatnonzero(~high), 0.7)
        # The target rides along as a last column, so that it is capped with its rows.
        task = capped(path.stem, rows[train], target[train], rows[test], rows[high])
        found.append(
            Task(
                task.name,
                task.train[:, :-1],
                task.target,
                task.normal[:, :-1],
                task.anomalous[:, :-1],
            )
        )
        targets = np.concatenate([task.normal[:, -1], task.anomalous[:, -1]])
        errors.append(
            [
                path.stem,
                *run.cached(
                    ("regression", path.stem, "rangead rejection"), rejection, found[-1], targets
                ),
            ]
        )
    results = compare(run, "regression", found, OURS | peers_for(run, "regression"))
    results |= compare(
        run,
        "regression",
        map(as_classes, found),
        {"rangead, on a classifier of quintiles": OURS["rangead"]},
    )
    show_suites("Regression", {"top tenth held out": results})
    show(
        "Error after rejecting flagged rows (5% rate)",
        ["", "all rows", "unflagged rows", "flagged"],
        errors,
    )
