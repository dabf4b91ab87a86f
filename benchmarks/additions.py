"""`partial_fit` with a hundred rows of a new class, against fitting again on all the data."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.stats import sem
from sentence_transformers import SentenceTransformer

import rangead
from benchmarks import chat, intents, mlp
from benchmarks.harness import Run, show
from benchmarks.model_methods import Recorded
from benchmarks.table_tasks import Task, files, split
from rangead.detector import Features
from rangead.fitting import Settings, fit_source

ADDED, MOST_ROWS, MOST_TESTED, TEXTS = 100, 6000, 1000, 500
GUARDS = ("before", "partial_fit", "refit")
# Takes rows of the data and a seed.
Fit = Callable[[np.ndarray, int], Any]


def sets_of(classes: np.ndarray, new: int, odd: int) -> dict[str, np.ndarray]:
    """Row numbers. The class `odd` stays an anomaly."""
    train, test = split(np.flatnonzero((classes != new) & (classes != odd)), 0.7)
    fresh, others = (np.random.default_rng(0).permutation(np.flatnonzero(classes == c)) for c in (new, odd))
    sets = {"train": train[: int(0.7 * MOST_ROWS)], "added": fresh[:ADDED]}
    return sets | {"old": test[: 2 * MOST_TESTED], "new": fresh[ADDED:][:MOST_TESTED], "odd": others[:MOST_TESTED]}


def compared(run: Run, fit: Fit, rows: Callable[[np.ndarray], Any], sets: dict[str, np.ndarray]) -> list[list[float]]:
    """For each of `GUARDS`, the share flagged of the old classes, of the new one and of the anomalies."""

    def flagged(guard: Any) -> list[float]:
        return [guard.report(rows(sets[name])).numpy().is_anomaly.mean() for name in ("old", "new", "odd")]

    found = []
    for seed in run.seeds:
        guard, both = (
            fit(sets["train"], seed),
            np.random.default_rng(seed).permutation([*sets["train"], *sets["added"]]),
        )
        found.append([flagged(guard), flagged(guard.partial_fit(rows(sets["added"]))), flagged(fit(both, seed))])
    return np.mean(found, axis=0).tolist()


def on_table(run: Run, kind: str, name: str, values: np.ndarray, classes: np.ndarray, *pair: int) -> list[list[float]]:
    sets = sets_of(classes, *pair)
    if kind == "table":
        return compared(
            run, lambda rows, s: rangead.RangeAD(random_state=s).fit(values[rows]), values.__getitem__, sets
        )
    task = Task(f"{name} without {pair}", "", values[sets["train"]], classes[sets["train"]], values, values[:1])
    model, scaled, _ = mlp.trained(run, task)
    inputs, method = scaled["test"], "paper" if "paper" in kind else "auto"
    return compared(
        run, lambda rows, s: rangead.fit(model, inputs[rows], seed=s, method=method), inputs.__getitem__, sets
    )


class Replay(rangead.Guard):
    def __init__(self, taps: Any, features: Features, seed: int) -> None:
        self._adopt(fit_source(Recorded(taps), features, Settings(seed=seed)))


def on_texts(run: Run) -> Iterator[tuple[str, str, Any]]:
    """Of CLINC's topics one is new, the next is the anomaly, and the others are normal."""
    lines = chat.read(run, "clinc_train")[: TEXTS * len(chat.TOPICS)]
    topics = {intent: at for at, listed in enumerate(chat.TOPICS.values()) for intent in listed.split()}
    classes, texts, seen = np.array([topics[line["label"]] for line in lines]), [line["text"] for line in lines], []

    def measure(new: int) -> list[list[float]]:
        if not seen:
            guard = rangead.fit(SentenceTransformer(intents.MODEL), texts[:100])
            seen.extend([guard.source.taps, Features.join(list(guard.features(texts, "")))])

        def rows(numbers: np.ndarray) -> Features:
            return Features(seen[1].values[numbers], lengths=seen[1].lengths[numbers])

        sets = sets_of(classes, new, (new + 1) % len(chat.TOPICS))
        return compared(run, lambda numbers, seed: Replay(seen[0], rows(numbers), seed), rows, sets)

    for half, (new, name) in list(run.halved(enumerate(chat.TOPICS)))[: 1 if run.quick else None]:
        yield "MiniLM", half, run.cached(("additions", "MiniLM", name), measure, new)


def on_tables(run: Run) -> Iterator[tuple[str, str, Any]]:
    for half, path in run.halved(files(run, "multiclass")):
        table = np.load(path)
        sizes = np.bincount(table["y"])
        eligible = np.random.default_rng(0).permutation(
            np.flatnonzero((sizes >= 1.8 * ADDED) & (sizes < 0.45 * sizes.sum()))
        )
        for pair in (eligible[:2].tolist(), eligible[1::-1].tolist()) if len(eligible) > 1 < len(sizes) - 2 else ():
            for kind in ("table", "own MLP", 'own MLP, "paper"'):
                given = run, kind, path.stem, table["X"].astype(float), table["y"], *pair
                yield kind, half, run.cached(("additions", kind, f"{path.stem} {pair[0]}"), on_table, *given)


def main(run: Run) -> None:
    groups: dict[tuple[str, str], list[Any]] = {}
    for kind, half, found in (*on_tables(run), *on_texts(run)):
        groups.setdefault((half, kind), []).extend([found] if found else [])
    rows = []
    for (half, kind), tasks in sorted(groups.items()):
        if tasks:
            means, errors = np.mean(tasks, axis=0).T, sem(np.diff(tasks, axis=1)[:, 1], axis=0)
            cells = (" / ".join(f"{100 * share:.1f}" for share in shares) for shares in means)
            rows.append([kind, half, len(tasks), *(f"{a} ± {100 * b:.1f}" for a, b in zip(cells, errors, strict=True))])
    header = ["", "half", "tasks", "old classes", "new class", "other anomalies"]
    show(f"Percent flagged: {' / '.join(GUARDS)} ± the error of the last two's difference", header, rows)
