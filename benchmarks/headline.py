"""The default against the paper's rule, the best peer and the target, from the suites that have run."""

import json

from benchmarks import plots
from benchmarks.harness import Run, show

TARGETS = {
    "tables": {"paper tables": 0.87, "more tables": 0.79, "new class": 0.88, "no labels": 0.88},
    "Swin-T": {"far": 0.98, "near": 0.985, "broken": 0.93},
    "ResNet-18": {"far": 0.97, "near": 0.97, "broken": 0.90},
    "DistilBERT": {"text": 0.98},
    "TCN": {"random split": 0.90},
}


def main(run: Run) -> None:
    rows = []
    for subject, targets in TARGETS.items():
        path = run.path("summary", subject)
        for suite, target in targets.items() if path.exists() else ():
            areas = {name: result["auroc"] for name, result in json.loads(path.read_text())[suite].items() if result}
            best = max((name for name in areas if not name.startswith("rangead")), key=areas.get)
            title = {"tables": suite, "DistilBERT": "text, DistilBERT", "TCN": "audio, TCN"}.get(
                subject, f"{suite} images, {subject}"
            )
            rows.append([title, areas["rangead"], areas["rangead paper"], areas[best], best, target])
    show("Headline", ["suite", "rangead", "the paper's rule", "best peer", "", "target"], rows)
    if rows:
        plots.headline(run, rows)
