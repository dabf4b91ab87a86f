"""Regressors, with the top (or bottom) tenth of the target held out as the anomaly."""

from pathlib import Path

import numpy as np

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import show_suites
from benchmarks.table_methods import OURS
from benchmarks.table_tasks import Task, capped, files, split
from benchmarks.tables import compare, peers_for


def rejection(task: Task, targets: np.ndarray, seed: int) -> list[float]:
    """The mean absolute error on all test rows and on the unflagged ones, and the share flagged."""
    detector = rangead.RangeAD(task="regression", false_alarm_rate=0.05, random_state=seed).fit(task.train, task.target)
    rows = np.vstack([task.normal, task.anomalous])
    errors, flagged = (
        np.abs(detector.predict_target(rows) - targets) / task.target.std(),
        detector.report(rows).is_anomaly,
    )
    return [errors.mean(), errors[~flagged].mean(), flagged.mean()]


def held_out(half: str, path: Path, side: str) -> tuple[Task, np.ndarray]:
    """The task, and the targets of its test rows."""
    table = np.load(path)
    rows, target = np.column_stack([table["X"], table["y"]]), table["y"].astype(float)
    signed = target if side == "top" else -target
    odd = signed > np.quantile(signed, 0.9)
    train, test = split(np.flatnonzero(~odd), 0.7)
    # The target rides along as a last column, so that it is capped with its rows.
    task = capped(f"{path.stem} {side}", half, rows[train], target[train], rows[test], rows[odd])
    parts = (task.normal[:, :-1], task.anomalous[:, :-1])
    return (
        Task(task.name, half, task.train[:, :-1], task.target, *parts),
        np.concatenate([task.normal[:, -1], task.anomalous[:, -1]]),
    )


def main(run: Run) -> None:
    paths, results = list(run.halved(files(run, "regression"))), {}
    for side in ("top", "bottom"):
        found = [held_out(half, path, side)[0] for half, path in paths]
        results[f"regression, {side} tenth"] = compare(run, "regression", found, OURS | peers_for(run, "regression"))
    show_suites(run, "Regression", results)
    errors = {
        path.stem: [
            run.cached(
                ("regression", path.stem, "rangead rejection", seed), rejection, *held_out(half, path, "top"), seed
            )
            for seed in range(3)
        ]
        for half, path in paths
    }
    show(
        "Error after rejecting flagged rows (5% rate)",
        ["", "all rows", "unflagged rows", "flagged"],
        [[name, *np.mean(by_seed, axis=0)] for name, by_seed in errors.items() if all(by_seed)],
    )
