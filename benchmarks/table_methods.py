"""rangead and its peers on a table. Each is fitted, and returns its scoring function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
from sklearn.covariance import LedoitWolf
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import rangead
from benchmarks.results import Row, metrics
from benchmarks.table_tasks import Task

Scorer = Callable[[np.ndarray], np.ndarray]
Method = Callable[[np.ndarray, np.ndarray | None, int], Scorer]

PYOD = {
    "AutoEncoder": "auto_encoder", "CBLOF": "cblof", "COF": "cof", "COPOD": "copod", "DeepSVDD": "deep_svdd",
    "ECOD": "ecod", "HBOS": "hbos", "IForest": "iforest", "KNN": "knn", "LODA": "loda", "LOF": "lof",
    "LUNAR": "lunar", "OCSVM": "ocsvm", "SOD": "sod",
}  # fmt: skip


def pyod_detector(name: str, columns: int, seed: int) -> Any:
    """At PyOD's defaults, but seeded and silent."""
    import torch

    torch.manual_seed(seed)
    np.random.seed(seed)
    cls = getattr(import_module(f"pyod.models.{PYOD[name]}"), name)
    options = {"random_state": seed, "verbose": 0, "n_features": columns}
    return cls(**{key: value for key, value in options.items() if key in signature(cls).parameters})


def pyod(name: str, train: np.ndarray, _: np.ndarray | None, seed: int) -> Scorer:
    scaler = StandardScaler().fit(train)
    detector = pyod_detector(name, train.shape[1], seed).fit(scaler.transform(train))
    return lambda rows: detector.decision_function(scaler.transform(rows))


def whitened(nearest: bool, train: np.ndarray, _: np.ndarray | None, seed: int) -> Scorer:
    scaler = StandardScaler().fit(train)
    variances, axes = np.linalg.eigh(LedoitWolf().fit(scaler.transform(train)).covariance_)
    matrix = axes / np.sqrt(np.maximum(variances, 1e-9))
    if not nearest:
        return lambda rows: np.linalg.norm(scaler.transform(rows) @ matrix, axis=1)
    return _nearest(lambda rows: scaler.transform(rows) @ matrix, train)


def range_scaled(train: np.ndarray, _: np.ndarray | None, seed: int) -> Scorer:
    return _nearest(MinMaxScaler().fit(train).transform, train)


def on_last_layer(train: np.ndarray, target: np.ndarray | None, seed: int) -> Scorer:
    """kNN on the last hidden layer of the network that rangead trains."""
    guard = ours(train, target, seed).guard
    span = guard.detector.layout.peaks[-2]
    return _nearest(lambda rows: np.vstack([part.values[:, span] for part in guard.features(rows, "")]), train)


def _nearest(transform: Callable[[np.ndarray], np.ndarray], train: np.ndarray) -> Scorer:
    detector = pyod_detector("KNN", 0, 0).fit(transform(train))
    return lambda rows: detector.decision_function(transform(rows))


@dataclass
class Ours:
    guard: rangead.RangeAD

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.guard.report(rows).score


def ours(train: np.ndarray, target: np.ndarray | None, seed: int, **options: Any) -> Ours:
    regresses = target is not None and target.dtype.kind == "f" and len(np.unique(target)) > 30
    task = "regression" if regresses else "classification"
    return Ours(rangead.RangeAD(random_state=seed, task=task, **options).fit(train, target))


OURS: dict[str, Method] = {"rangead": ours, "rangead paper": partial(ours, method="paper")}
PEERS: dict[str, Method] = {name: partial(pyod, name) for name in PYOD}
PEERS |= {
    "whitened KNN": partial(whitened, True),
    "range-scaled KNN": range_scaled,
    "Mahalanobis": partial(whitened, False),
}


def evaluate(method: Method, task: Task, seed: int) -> Row:
    rows = np.vstack([task.normal, task.anomalous])
    order = np.random.default_rng(0).permutation(len(rows))  # some peers compare test rows with each other
    try:
        scorer = method(task.train, task.target, seed)
        scores = scorer(rows[order])[np.argsort(order)]
    except ValueError as error:
        if method not in PEERS.values():
            raise
        print(f"A peer failed on {task.name}, which is left out of its mean: {error}")
        return {}
    cut = scorer.guard.threshold if isinstance(scorer, Ours) else None
    return metrics(scores[: len(task.normal)], scores[len(task.normal) :], cut)
