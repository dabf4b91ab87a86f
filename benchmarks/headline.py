"""The default against the best peer, on the reported half of each suite that has run."""

import json

from benchmarks import plots
from benchmarks.harness import Run, show
from benchmarks.results import COMPARISON, Results, comparison_cells


def main(run: Run) -> None:
    found = {}
    for path in run.path("summary", "any").parent.glob("*.json"):
        results = Results(**json.loads(path.read_text()))
        tasks = results.tasks("reported")
        if comparison := results.comparison(tasks or results.tasks()):
            found[path.stem + " (tuned on)" * (not tasks)] = comparison
    found = dict(sorted(found.items(), key=lambda pair: pair[1]["peer recall"][1] - pair[1]["recall"]))
    show("Headline", ["suite", *COMPARISON], [[name, *comparison_cells(each)] for name, each in found.items()])
    if found:
        plots.headline(run, {name: (each["recall"], each["peer recall"][1]) for name, each in found.items()})
