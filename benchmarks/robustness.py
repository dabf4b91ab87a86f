"""The loss of AUROC when anomalies hide in the normal data."""

from dataclasses import replace

import numpy as np

from benchmarks.harness import Run, show
from benchmarks.results import mean_of
from benchmarks.table_methods import OURS, PEERS, evaluate
from benchmarks.table_tasks import Task, tasks

METHODS = {"rangead": OURS["rangead"], "KNN": PEERS["KNN"], "IForest": PEERS["IForest"]}
SHARES = (0, 0.01, 0.05)


def contaminated(task: Task, share: float) -> Task:
    """Half of the anomalies may hide, and the other half are tested. Normal rows are cut to make the share."""
    random = np.random.default_rng(0)
    hidden, tested = np.array_split(random.permutation(task.anomalous), 2)
    normal = random.permutation(len(task.train))[: int(len(hidden) / SHARES[-1])]
    count = round(share * len(normal))
    target = None if task.target is None else task.target[np.concatenate([normal, normal[:count]])]
    return replace(task, train=np.vstack([task.train[normal], hidden[:count]]), target=target, anomalous=tested)


def main(run: Run) -> None:
    rows = []
    for suite in ("paper tables", "no labels"):
        found = [task for task in tasks(run, suite) if len(task.anomalous) >= 20 and len(task.train) >= 200]
        for name, method in METHODS.items():
            clean, *dirty = (
                mean_of(
                    run.cached(("robustness", task.name, name, share), evaluate, method, contaminated(task, share), 0)
                    for task in found
                )["auroc"]
                for share in SHARES
            )
            rows.append(
                [f"{suite} ({len(found)})", name, clean, *(f"{area:.3f} ({area - clean:+.3f})" for area in dirty)]
            )
    show("Anomalies hidden in the normal data", ["suite", "", "clean", "1%", "5%"], rows)
