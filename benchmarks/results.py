"""Measuring detection, and comparing methods over the tasks and seeds of a suite."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import sem
from sklearn.metrics import roc_auc_score

from benchmarks.harness import HALVES, Run, show

Row = dict[str, Any]
MEASURES = ("recall", "auroc")
COMPARISON = [
    "caught at 1%",
    "best peer",
    "lead",
    "AUROC",
    "best peer",
    "lead",
    "own threshold: caught",
    "false alarms",
]
ENOUGH_TASKS = 5  # with fewer, a standard error is taken over the seeds


def metrics(normal: Any, anomalous: Any, cut: float | None = None) -> Row:
    """The recall is at the score that 1% of these normal inputs pass. `cut` is a guard's own threshold."""
    normal, anomalous = (np.nan_to_num(np.asarray(scores, float)) for scores in (normal, anomalous))
    labels = np.repeat([False, True], [len(normal), len(anomalous)])
    found = {
        "recall": np.mean(anomalous > np.quantile(normal, 0.99)),
        "auroc": roc_auc_score(labels, np.concatenate([normal, anomalous])),
    }
    return found if cut is None else found | {"caught": np.mean(anomalous > cut), "false alarms": np.mean(normal > cut)}


def mean_of(results: Iterable[Row | None]) -> Row | None:
    found = [result for result in results if result]
    return {name: float(np.mean([result[name] for result in found])) for name in found[0]} if found else None


@dataclass
class Results:
    """For each method and task, a row for each seed."""

    rows: dict[str, dict[str, list[Row]]] = field(default_factory=dict)
    halves: dict[str, str] = field(default_factory=dict)

    def add(self, half: str, task: str, method: str, by_seed: Iterable[Row | None]) -> None:
        self.halves[task] = half
        if found := [row for row in by_seed if row]:
            self.rows.setdefault(method, {})[task] = found

    def tasks(self, half: str | None = None) -> list[str]:
        return [task for task, its_half in self.halves.items() if half in (None, its_half)]

    def means(self, tasks: Sequence[str]) -> dict[str, Any]:
        """Of the methods that have run on nearly all of these tasks."""
        found = {name: [rows[task] for task in tasks if task in rows] for name, rows in self.rows.items()}
        return {name: mean_of(map(mean_of, rows)) for name, rows in found.items() if len(rows) > 0.9 * len(tasks)}

    def comparison(self, tasks: Sequence[str], ours: str = "rangead") -> dict[str, Any] | None:
        """Our means; and for each measure the best peer, its mean, and the standard error of our lead."""
        means = self.means(tasks)
        peers = [name for name in means if not name.startswith("rangead")]
        if ours not in means or not peers:
            return None
        found = dict(means[ours])
        for measure in MEASURES:
            best = max(peers, key=lambda name, measure=measure: means[name][measure])
            shared = [task for task in tasks if task in self.rows[best] and task in self.rows[ours]]
            mine, theirs = (
                np.array([np.resize([row[measure] for row in self.rows[name][task]], 3) for task in shared])
                for name in (ours, best)
            )
            error = sem((mine - theirs).mean(axis=int(len(shared) >= ENOUGH_TASKS)))
            found[f"peer {measure}"] = best, means[best][measure], error
        return found


def comparison_cells(found: Mapping[str, Any]) -> list[Any]:
    cells = []
    for measure in MEASURES:
        name, theirs, error = found[f"peer {measure}"]
        cells += [found[measure], f"{theirs:.3f} {name}", f"{found[measure] - theirs:+.3f} ± {error:.3f}"]
    return [*cells, found.get("caught"), found.get("false alarms")]


def show_suites(run: Run, title: str, suites: Mapping[str, Results]) -> None:
    """Every method on each half, then rangead against the best peer. The headline reads what this stores."""
    for half in run.halves:
        means = {name: results.means(results.tasks(half)) for name, results in suites.items() if results.tasks(half)}
        rows = [
            [
                method,
                *(
                    (method in of and "{recall:.2f} / {auroc:.3f}".format(**of[method])) or None
                    for of in means.values()
                ),
            ]
            for method in dict.fromkeys(method for of in means.values() for method in of)
        ]
        if rows:
            show(f"{title}, {half} half: caught at 1% / AUROC", ["", *means], rows)
    rows = []
    for name, results in suites.items():
        run.store(("summary", name), vars(results))
        tasks = results.tasks()
        parts = {half: results.tasks(half) for half in HALVES}
        if len(tasks) < ENOUGH_TASKS:
            parts = {f"{task} ({results.halves[task]})": [task] for task in tasks}
        for part, chosen in (parts | {"all": tasks} if tasks not in parts.values() else parts).items():
            if found := chosen and results.comparison(chosen):
                rows.append([name, part, len(chosen), *comparison_cells(found)])
    show(f"{title}: rangead against the best peer", ["suite", "part", "tasks", *COMPARISON], rows)
