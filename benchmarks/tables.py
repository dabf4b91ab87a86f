"""The table suites."""

from collections.abc import Iterable

from benchmarks.harness import Run
from benchmarks.results import Results, show_suites
from benchmarks.table_methods import OURS, PEERS, Method, evaluate, on_last_layer
from benchmarks.table_tasks import SUITES, Task, tasks

# Of the others, only the neural peers are random, and they are too slow for three seeds.
THREE_SEEDS = ("rangead", "IForest", "LODA", "CBLOF", "KNN on our last layer")
# These take minutes where the others take seconds, so they run on the paper's tables only.
SLOW = ("LUNAR", "DeepSVDD")
# These compare test rows with each other and score at chance. Only the paper's comparison has them.
AT_CHANCE = ("COF", "SOD")


def compare(run: Run, suite: str, found: Iterable[Task], methods: dict[str, Method]) -> Results:
    results = Results()
    for task in found:
        for name, method in methods.items():
            cache = run.of_peers if name in PEERS else run
            seeds = run.seeds if name.split(",")[0] in THREE_SEEDS else [0]
            rows = (cache.cached((suite, task.name, name, seed), evaluate, method, task, seed) for seed in seeds)
            results.add(task.half, task.name, name, rows)
    return results


def peers_for(run: Run, suite: str) -> dict[str, Method]:
    without = AT_CHANCE + SLOW * (suite != "paper tables" or run.quick)
    peers = {name: peer for name, peer in PEERS.items() if name not in without}
    return peers if suite in list(SUITES)[:3] else peers | {"KNN on our last layer": on_last_layer}


def main(run: Run) -> None:
    show_suites(run, "Tables", {s: compare(run, s, tasks(run, s), OURS | peers_for(run, s)) for s in SUITES})
