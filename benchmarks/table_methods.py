"""rangead and its peers on a table. Each is fitted, and returns its scoring function."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
from sklearn.covariance import LedoitWolf
from sklearn.preprocessing import StandardScaler

import rangead
from benchmarks.harness import Row, metrics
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
    detector = pyod_detector("KNN", 0, seed).fit(scaler.transform(train) @ matrix)
    return lambda rows: detector.decision_function(scaler.transform(rows) @ matrix)


def ours(train: np.ndarray, target: np.ndarray | None, seed: int, **options: Any) -> Scorer:
    task = (
        "auto"
        if target is None
        else "regression"
        if target.dtype.kind == "f" and len(np.unique(target)) > 30
        else "classification"
    )
    detector = rangead.RangeAD(random_state=seed, task=task, **options).fit(train, target)
    return lambda rows: -detector.score_samples(rows)


OURS: dict[str, Method] = {"rangead": ours, "rangead paper": partial(ours, method="paper")}
PEERS: dict[str, Method] = {name: partial(pyod, name) for name in PYOD}
PEERS |= {"whitened KNN": partial(whitened, True), "Mahalanobis": partial(whitened, False)}


def evaluate(method: Method, task: Task, seed: int) -> Row:
    rows = np.vstack([task.normal, task.anomalous])
    order = np.random.default_rng(0).permutation(len(rows))  # some peers compare test rows with each other
    try:
        scores = method(task.train, task.target, seed)(rows[order])[np.argsort(order)]
    except ValueError as error:
        if method not in PEERS.values():
            raise
        print(f"A peer failed on {task.name}, which is left out of its mean: {error}")
        return {}
    return metrics(scores[: len(task.normal)], scores[len(task.normal) :])
