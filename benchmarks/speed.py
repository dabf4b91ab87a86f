"""Every speed target, and every interface at three sizes. Run it on an otherwise idle machine."""

from benchmarks import inspection, speed_models, speed_series, speed_tables
from benchmarks.harness import Run, show

PROCESS = ["", "time", "peak memory"]
SECTIONS = {
    "The range check, 2,000 neurons": (
        speed_models.range_check,
        ["rows", "time", "faster than torch", "over one read", "the same, for all of `monitor(x)`"],
    ),
    "Fitting": (speed_models.fitting, ["", "one plain pass", "`fit`"]),
    "Apps": (speed_models.apps, ["", "texts", "untouched", "the guard's call", "`watch`"]),
    "A chat's verdict": (speed_models.verdicts, ["prompts", "turns", "new tokens", "untouched", "guarded"]),
    "Defect maps": (inspection.speed, ["", "untouched ResNet-18", "rangead", "PatchCore takes", "PaDiM takes"]),
    "Generating with distilgpt2": (speed_models.generation, ["batch", "new tokens", "untouched", "guarded"]),
    "The estimator, 50 columns": (speed_tables.estimator, ["", "time", "peers take"]),
    "The paper's methods in time": (speed_tables.paper_times, ["", "AUROC", "score", "fit"]),
    "Whole processes": (speed_tables.commands, PROCESS),
    "Series": (speed_series.steps, ["sensors", "fit", "a step", "kNN takes", "with hindsight", "a live step"]),
    "Sensor logs as whole processes": (speed_series.logs, PROCESS),
    "Memory of a long fit": (speed_tables.fit_memory, PROCESS),
    "Scaling": (speed_tables.scaling, ["", "usual size", "one input", "usual", "time at 10×", "memory at 10×"]),
}


def main(run: Run) -> None:
    tables = [run.cached(("speed", "overhead", name), speed_models.overhead, run, name) for name in speed_models.MODELS]
    show(
        "A monitor over the untouched model",
        ["", "batch", "untouched", '`"paper"`', "default"],
        [row for table in tables for row in table or ()],
    )
    for title, (measure, header) in SECTIONS.items():
        if rows := run.cached(("speed", measure.__name__), measure, run):
            show(title, header, rows)
