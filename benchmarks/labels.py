"""Ten known anomalies at fit: what they add on their own kind, and what they cost on others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.preprocessing import OneHotEncoder

import rangead
from benchmarks.commands import nsl_kdd
from benchmarks.harness import Run, show
from benchmarks.results import Results, Row, mean_of, metrics, show_suites
from benchmarks.table_tasks import Task, tasks

KNOWN, FEWEST_TESTED = 10, 15
COMMON_ATTACKS = 6


def drawn(task: Task, seed: int) -> tuple[Any, Any]:
    """The known anomalies, and those that are tested."""
    order = np.random.default_rng(seed).permutation(len(task.anomalous))
    return task.anomalous[order[:KNOWN]], task.anomalous[order[KNOWN:]]


def ours(task: Task, seed: int, told: bool, others: Any = None) -> Row:
    known, tested = drawn(task, seed)
    guard = rangead.RangeAD(random_state=seed).fit(task.train, anomalies=known if told else None)
    found = metrics(guard.report(task.normal).score, guard.report(tested).score, guard.threshold)
    return found if others is None else found | {"others": guard.report(others).is_anomaly.mean()}


def boosting(task: Task, seed: int) -> Row:
    """Shallow trees with small leaves and balanced classes, which suits ten examples far better than its defaults."""
    known, tested = drawn(task, seed)
    sets = [task.train, known, task.normal, tested]
    if isinstance(known, pl.DataFrame):
        words, numbers = pl.col(pl.String), pl.exclude(pl.String)
        encode = (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(pl.concat(sets[:2]).select(words)).transform
        )
        sets = [np.hstack([rows.select(numbers).to_numpy(), encode(rows.select(words))]) for rows in sets]
    model = HistGradientBoostingClassifier(
        max_depth=3,
        min_samples_leaf=5,
        max_features=0.5,
        class_weight="balanced",
        early_stopping=False,
        random_state=seed,
    ).fit(np.vstack(sets[:2]), np.repeat([0, 1], [len(task.train), KNOWN]))
    return metrics(*map(model.decision_function, sets[2:]))


def compared(run: Run, found: Iterator[Task]) -> Results:
    results = Results()
    for task in found:
        methods = {"rangead": (run, ours, True), "rangead without them": (run, ours, False)}
        for name, (cache, method, *told) in (methods | {"gradient boosting": (run.of_peers, boosting)}).items():
            rows = (cache.cached(("labels", task.name, name, seed), method, task, seed, *told) for seed in run.seeds)
            results.add(task.half, task.name, name, rows)
    return results


def main(run: Run) -> None:
    normal, test = nsl_kdd(run)
    attacks = test.filter(pl.col("label") != "normal")
    traffic = Task(
        "NSL-KDD",
        "tuning",
        normal.drop("label"),
        None,
        test.filter(label="normal").drop("label"),
        attacks.drop("label"),
    )
    tables = (task for task in tasks(run, "no labels") if len(task.anomalous) >= KNOWN + FEWEST_TESTED)
    show_suites(
        run, "Few labels", {"few labels": compared(run, tables), "few labels, NSL-KDD": compared(run, iter([traffic]))}
    )
    rows = []
    for kind in (
        attacks["label"].value_counts().sort("count", descending=True)["label"][: 1 if run.quick else COMMON_ATTACKS]
    ):
        task = replace(traffic, anomalous=attacks.filter(label=kind).drop("label"))
        others = attacks.filter(pl.col("label") != kind).drop("label")
        both = [
            mean_of(run.cached(("labels", kind, f"rangead {told}", s), ours, task, s, told, others) for s in run.seeds)
            for told in (False, True)
        ]
        rows += (
            [[kind, *(f"{both[0][m]:.3f} → {both[1][m]:.3f}" for m in ("caught", "others", "false alarms"))]]
            if all(both)
            else []
        )
    show(
        "NSL-KDD, without and with ten attacks of one kind",
        ["kind", "that kind flagged", "other attacks", "normal test rows"],
        rows,
    )
