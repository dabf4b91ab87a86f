"""The table suites: which rows are normal, and which are tested."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import Run

SUITES = {
    "OddBench": "oddbench/unlabelled",
    "OvRBench": "ovrbench",
    "no labels": "adbench",
    "paper tables": "oddbench/paper",
    "more tables": "oddbench/more",
    "new class": "multiclass",
}
TRAIN_ROWS, NORMAL_ROWS, ANOMALIES = 6000, 2500, 1000


@dataclass(frozen=True)
class Task:
    name: str
    half: str
    train: np.ndarray
    target: np.ndarray | None
    normal: np.ndarray
    anomalous: np.ndarray


def capped(
    name: str, half: str, train: np.ndarray, target: np.ndarray | None, normal: np.ndarray, anomalous: np.ndarray
) -> Task:
    random = np.random.default_rng(0)
    sets = zip((train, normal, anomalous), (TRAIN_ROWS, NORMAL_ROWS, ANOMALIES), strict=True)
    first, second, third = (np.sort(random.permutation(len(rows))[:cap]) for rows, cap in sets)
    arrays = [rows.astype(np.float64) for rows in (train[first], normal[second], anomalous[third])]
    return Task(name, half, arrays[0], None if target is None else target[first], *arrays[1:])


def split(rows: np.ndarray, share: float) -> list[np.ndarray]:
    return np.split(np.random.default_rng(0).permutation(rows), [int(share * len(rows))])


def held_out_classes(name: str, half: str, features: np.ndarray, classes: np.ndarray) -> Iterator[Task]:
    """Both tasks of a table are in one half."""
    sizes = np.bincount(classes)
    eligible = np.flatnonzero((sizes >= 20) & (sizes < 0.45 * len(classes)))
    for held in np.random.default_rng(0).permutation(eligible)[:2]:
        train, test = split(np.flatnonzero(classes != held), 0.7)
        yield capped(f"{name} {held}", half, features[train], classes[train], features[test], features[classes == held])


def files(run: Run, folder: str, pattern: str = "*.npz") -> list[Path]:
    found = sorted((run.data / folder).glob(pattern))
    if not found:
        raise SystemExit(f"No {pattern} in {run.data / folder}; docs/benchmarks.md says where to get them.")
    return sorted(found, key=lambda path: path.stat().st_size)[:4] if run.quick else found


def tasks(run: Run, suite: str) -> Iterator[Task]:
    for half, path in run.halved(files(run, SUITES[suite])):
        table = np.load(path)
        if suite == "new class":
            yield from held_out_classes(path.stem, half, table["X"], table["y"])
        elif suite == "no labels":
            rows, odd = table["X"], table["y"] == 1
            train, test = split(np.flatnonzero(~odd), 0.5)
            yield capped(path.stem, half, rows[train], None, rows[test], rows[odd])
        else:
            test, odd = table["test"], table["test_labels"] == 1
            yield capped(path.stem, half, table["train"], table.get("train_groups"), test[~odd], test[odd])
