"""The delay of a drift alarm on real changes, against River's detectors on the model's confidence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from river.drift import ADWIN, KSWIN

import rangead
from benchmarks import images, mlp
from benchmarks.harness import Run, show
from benchmarks.table_tasks import Task, split

STREAMS, BEFORE, AFTER = 20, 500, 2000
# Each peer gets the most sensitive of these settings that raises no more false alarms than ours.
PEERS: dict[str, tuple[Callable[[float], Any], list[float]]] = {
    "ADWIN": (lambda level: ADWIN(delta=level), [0.9, 0.5, 0.1, 0.02, 0.002]),
    "KSWIN": (lambda level: KSWIN(alpha=level, seed=0), [1e-3, 1e-4, 1e-5, 1e-6, 1e-8]),
}


@dataclass
class Change:
    """Scored inputs, and how a stream draws them: `normal` rows first, then those of `changed`."""

    guard: Any
    report: rangead.Report
    confidence: np.ndarray
    normal: np.ndarray
    changed: Callable[[np.random.Generator], np.ndarray]


def of_table(rows: np.ndarray, classes: np.ndarray, known: np.ndarray, changed: Callable[..., np.ndarray]) -> Change:
    train, normal = np.array_split(np.random.default_rng(0).permutation(np.flatnonzero(known)), 2)
    guard = rangead.RangeAD(task="classification", random_state=0).fit(rows[train], classes[train])
    return Change(
        guard,
        guard.report(rows),
        guard.predict_target_proba(rows).max(axis=1),
        normal,
        lambda random: changed(random, normal),
    )


def gas(run: Run) -> Change:
    table = np.load(run.data / "multiclass" / "gas_drift.npz")
    early = table["batch"] <= 2
    return of_table(table["X"], table["y"], early, lambda *_: np.flatnonzero(~early)[:AFTER])


def with_a_tenth(new: np.ndarray, random: np.random.Generator, normal: np.ndarray) -> np.ndarray:
    return np.where(random.random(AFTER) < 0.1, random.choice(new, AFTER), random.choice(normal, AFTER))


def new_class(run: Run, name: str) -> Change:
    table = np.load(run.data / "multiclass" / f"{name}.npz")
    new = table["y"] == 0
    return of_table(table["X"], table["y"], ~new, partial(with_a_tenth, np.flatnonzero(new)))


def new_letters(run: Run) -> Change:
    """On a user's own MLP, which was trained without three of the letters."""
    table = np.load(run.data / "multiclass" / "letter.npz")
    new = np.isin(table["y"], np.random.default_rng(0).choice(26, 3, replace=False))
    train, test = split(np.flatnonzero(~new), 0.7)
    model, sets, _ = mlp.trained(
        run, Task("letters", "", table["X"][train], table["y"][train], table["X"][test], table["X"][new])
    )
    guard, rows = (
        rangead.fit(model, sets["train"], calibration=sets["calibration"]),
        torch.cat([sets["test"], sets["new class"]]),
    )
    with torch.no_grad():
        logits, report = guard(rows)
    changed = partial(with_a_tenth, np.arange(len(test), len(rows)), normal=np.arange(len(test)))
    return Change(guard, report.numpy(), logits.softmax(1).amax(1).numpy(), np.arange(len(test)), changed)


def fading_noise(run: Run) -> Change:
    """Noise grows to a deviation of 0.12 over 1,000 images, in four steps."""
    subject = images.subject(run, "ResNet-18")
    files, levels = images.paths(run, "imagenette_val")[1::2], np.linspace(0, 0.12, 5)
    monitor = subject.monitor(run, "imagenette_train", "rangead").calibrate(subject.batches("imagenette_val even"))
    pictures = images.read(files)
    with torch.no_grad():
        results = [
            monitor(images.normalised((part + level * torch.randn_like(part)).clamp(0, 1)))
            for level in levels
            for part in pictures.split(4)
        ]
    report = rangead.Report.join([part for _, part in results], len(monitor.layers))
    confidence = torch.cat([logits.softmax(1).amax(1) for logits, _ in results]).numpy()
    steps = np.minimum(1 + np.arange(AFTER) // 250, 4) * len(files)
    return Change(
        monitor,
        report,
        confidence,
        np.arange(len(files)),
        lambda random: steps + random.integers(len(files), size=AFTER),
    )


def first_alarm(detector: Any, values: np.ndarray) -> float:
    for index, value in enumerate(values.tolist()):
        detector.update(value)
        if detector.drift_detected:
            return index
    return np.inf


def delays(make: Callable[..., Change], *arguments: Any) -> dict[str, list[float]]:
    """For each method, the median delay and the number of false alarms on unchanged streams."""
    change, random = make(*arguments), np.random.default_rng(0)
    quiet = [random.choice(change.normal, BEFORE + AFTER) for _ in range(STREAMS)]
    drifting = [np.concatenate([stream[:BEFORE], change.changed(random)]) for stream in quiet]

    def ours(stream: np.ndarray) -> float:
        alarm = rangead.DriftAlarm(change.guard)
        return alarm.drift.raised_at if alarm.update(change.report[stream]) else np.inf

    def delay(alarms: Iterator[float]) -> float:
        return float(np.median([alarm_at - BEFORE for alarm_at in alarms if alarm_at >= BEFORE] or [np.inf]))

    allowed = sum(ours(stream) < np.inf for stream in quiet)
    results = {"rangead": [delay(map(ours, drifting)), allowed]}
    for name, (build, levels) in PEERS.items():
        for level in levels:
            false = 0
            for stream in quiet:
                false += first_alarm(build(level), change.confidence[stream]) < np.inf
                if false > allowed and level != levels[-1]:
                    break
            if false <= allowed:
                break
        results[name] = [delay(first_alarm(build(level), change.confidence[stream]) for stream in drifting), false]
    return results


def main(run: Run) -> None:
    changes = {"gas sensors, batch by batch": (gas, run)}
    changes |= {f"{name}, 10% of a new class": (new_class, run, name) for name in ("pendigits", "letter", "satimage")}
    changes["an MLP on letter, 10% of three new letters"] = (new_letters, run)
    changes["noise fading into Imagenette"] = (fading_noise, run)
    rows = []
    for title, arguments in list(changes.items())[: 1 if run.quick else None]:
        results = run.cached(("drift", title), delays, *arguments) or {}
        rows.append(
            [title, *(f"{'none' if np.isinf(delay) else round(delay)} ({false})" for delay, false in results.values())]
        )
    show(f"Median delay in inputs (false alarms in {STREAMS} unchanged streams)", ["", "rangead", *PEERS], rows)
