"""Sensor streams (SKAB, NAB), and whole series with a class held out (UCR)."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

import rangead
from benchmarks.audio import SUITE, tcn, trained_subject
from benchmarks.harness import Run, show
from benchmarks.model_suites import Subject
from benchmarks.results import Results, Row, metrics, show_suites
from benchmarks.table_methods import pyod
from benchmarks.table_tasks import files

WINDOW = 32
# kNN and PCA draw nothing at random, and the LSTM takes ten minutes for one seed.
THREE_SEEDS = ("rangead", "rangead paper", "windowed IForest")
LABELS = ("anomaly", "changepoint")
Stream = tuple[str, pl.DataFrame, int]  # name, table with the time first, steps of normal history


def streams(run: Run, source: str) -> Iterator[Stream]:
    """Each source's own convention: SKAB trains on 400 steps of a run, NAB on the first 15%."""
    for path in files(run, f"series/{source}", "*.csv"):
        table = pl.read_csv(path, try_parse_dates=True, infer_schema_length=None)
        start = 400 if source == "skab" else int(0.15 * len(table))
        if "anomaly" in table.columns and table["anomaly"][start:].cast(bool).any():
            yield path.stem, table, start


def ours(table: pl.DataFrame, start: int, seed: int, **options: object) -> np.ndarray:
    return rangead.SeriesDetector(table.columns[0], seed=seed, **options).fit(table[:start]).report(table).score[start:]


def windowed(name: str, table: pl.DataFrame, start: int, seed: int) -> np.ndarray:
    values = table[:, 1:].to_numpy()
    windows = sliding_window_view(values, WINDOW, axis=0).reshape(len(values) - WINDOW + 1, -1)
    if name == "PCA":
        from pyod.models.pca import PCA

        return PCA().fit(windows[: start - WINDOW + 1]).decision_function(windows[start - WINDOW + 1 :])
    return pyod(name, windows[: start - WINDOW + 1], None, seed)(windows[start - WINDOW + 1 :])


def lstm(table: pl.DataFrame, start: int, seed: int) -> np.ndarray:
    from pyod.models.ts_lstm import LSTMAD

    torch.manual_seed(seed)
    values = table[:, 1:].to_numpy()
    values = (values - values[:start].mean(axis=0)) / (values[:start].std(axis=0) + 1e-9)
    return LSTMAD().fit(values[:start]).decision_function(values)[start:]


METHODS: dict[str, Callable[[pl.DataFrame, int, int], np.ndarray]] = {
    "rangead": ours,
    "rangead paper": partial(ours, method="paper"),
}
METHODS |= {f"windowed {name}": partial(windowed, name) for name in ("IForest", "KNN", "PCA")} | {"LSTM": lstm}


def evaluate(method: str, table: pl.DataFrame, start: int, seed: int) -> Row:
    scores, odd = (
        METHODS[method](table.drop(LABELS, strict=False), start, seed),
        table["anomaly"][start:].to_numpy() > 0,
    )
    return metrics(scores[~odd], scores[odd])


def later_false_alarms(table: pl.DataFrame) -> float:
    """Fitted on the first 70% of a stream's anomaly-free start, the share flagged in the rest."""
    odd = table["anomaly"].cast(bool) if "anomaly" in table.columns else pl.Series([False])
    table = table[: odd.arg_max() if odd.any() else None].drop(LABELS, strict=False)
    start = int(0.7 * len(table))
    return float(rangead.SeriesDetector(table.columns[0]).fit(table[:start]).report(table).is_anomaly[start:].mean())


def simulated_false_alarms(steps: int) -> list[float]:
    """On three sensors that never change their ways, the mean over eight histories."""
    rates = []
    for seed in range(8):
        noise = np.random.default_rng(seed).normal(size=(steps + 10_000, 3))
        wave = np.sin(np.arange(len(noise)) / 7)[:, None] + 0.1 * noise
        rates.append(
            [
                rangead.SeriesDetector(seed=seed).fit(signal[:steps]).report(signal[steps:]).is_anomaly.mean()
                for signal in (noise, wave, lfilter([1], [1, -0.9], noise, axis=0))
            ]
        )
    return np.mean(rates, axis=0).tolist()


def held_out_class(run: Run, name: str) -> Subject:
    archive = np.load(run.data / "series" / f"{name}.npz")
    values, labels, train = (torch.tensor(archive["X"], dtype=torch.float32), archive["y"], archive["split"] == "train")
    odd = labels == np.random.default_rng(0).choice(np.unique(labels))
    sets = {"train": values[train & ~odd], "test": values[~train & ~odd], "odd": values[odd]}
    torch.manual_seed(0)
    stride = 1 + values.shape[2] // 100
    model = tcn(values.shape[1], len(np.unique(labels)) - 1, 4 * stride, stride, 32)
    epochs = max(2, (100 if run.quick else 600) * 32 // len(sets["train"]))
    return trained_subject(run, f"UCR {name}", model, sets, labels[train & ~odd], epochs)


def main(run: Run) -> None:
    results = {"SKAB": Results(), "NAB": Results()}
    for source, found in results.items():
        for half, (name, table, start) in run.halved(streams(run, source.lower())):
            for method in METHODS:
                cache = run if method.startswith("rangead") else run.of_peers
                seeds = run.seeds if method in THREE_SEEDS else [0]
                rows = (cache.cached((source, name, method, s), evaluate, method, table, start, s) for s in seeds)
                found.add(half, name, method, rows)
    show_suites(run, "Sensor streams, point by point", results)
    long = [path for path in files(run, "series", "*/*.csv") if path.parent.name == "nab" or "free" in path.name]
    rates = [
        [
            path.stem,
            run.cached(("later", path.stem, "rangead"), later_false_alarms, pl.read_csv(path, try_parse_dates=True)),
        ]
        for path in long
    ]
    show("False alarms at 1% on later normal steps", ["stream", "flagged"], rates)
    simulated = {
        steps: run.cached(("later", steps, "rangead"), simulated_false_alarms, steps)
        for steps in (400, 1000, 3000, 10_000)[: 1 if run.quick else None]
    }
    show(
        "False alarms at 1% on simulated sensors",
        ["steps of history", "noise", "a wave", "autoregression (0.9)"],
        [[f"{steps:,}", *rates] for steps, rates in simulated.items() if rates],
    )
    whole = Results()
    for half, path in run.halved(files(run, "series")):
        held_out_class(run, path.stem).judge(run, SUITE, whole, half)
    show_suites(run, "Whole series", {"UCR, a class held out": whole})
