"""The four table suites."""

from collections.abc import Iterable

from benchmarks.harness import Row, Run, mean_of, show_suites
from benchmarks.table_methods import OURS, PEERS, Method, evaluate
from benchmarks.table_tasks import SUITES, Task, tasks

THREE_SEEDS = ("rangead", "IForest", "LODA", "CBLOF")
# These take minutes where the others take seconds, so they run on the paper's tables only.
SLOW = ("COF", "SOD", "LUNAR", "DeepSVDD")


def per_task(run: Run, suite: str, found: Iterable[Task], methods: dict[str, Method]) -> dict[str, list[Row | None]]:
    results: dict[str, list[Row | None]] = {name: [] for name in methods}
    for task in found:
        for name, method in methods.items():
            seeds = range(3 if name in THREE_SEEDS and not run.quick else 1)
            results[name].append(
                mean_of(run.cached((suite, task.name, name, seed), evaluate, method, task, seed) for seed in seeds)
            )
    return results


def compare(run: Run, suite: str, found: Iterable[Task], methods: dict[str, Method]) -> dict[str, Row | None]:
    """Each method's mean over the tasks; None until it has run on nearly all of them."""
    results = per_task(run, suite, found, methods)
    return {
        name: mean_of(by_task) if by_task.count(None) <= len(by_task) // 10 else None
        for name, by_task in results.items()
    }


def peers_for(run: Run, suite: str) -> dict[str, Method]:
    return {name: peer for name, peer in PEERS.items() if name not in SLOW or (suite == SUITES[0] and not run.quick)}


def main(run: Run) -> None:
    results = {suite: compare(run, suite, tasks(run, suite), OURS | peers_for(run, suite)) for suite in SUITES}
    run.store(("summary", "tables"), results)
    show_suites("Tables", results)
