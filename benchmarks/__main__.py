"""python -m benchmarks tables images --data DIR"""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

from benchmarks.harness import HALVES, Run

DETECTION = [
    "tables",
    "mlp",
    "images",
    "inspection",
    "text",
    "intents",
    "labels",
    "audio",
    "paper",
    "robustness",
    "commands",
    "regression",
    "series",
    "tsb",
    "fleet",
    "drift",
    "language",
    "chat",
    "additions",
    "headline",
]
OTHERS = ["speed", "export", "cluster", "cuda", "overlay"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "benchmarks", nargs="*", metavar="NAME", help=f"{', '.join(DETECTION)} (the default); {', '.join(OTHERS)}"
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "rangead-benchmarks")
    parser.add_argument("--plots", type=Path, default=Path("docs/plots"))
    parser.add_argument("--quick", action="store_true", help="a few small tasks of each suite")
    parser.add_argument("--half", choices=HALVES, help="only this half of each suite")
    parser.add_argument("--only", default="", metavar="REGEX", help="compute only these missing results")
    parser.add_argument("--redo", default="", metavar="REGEX", help="compute these cached results again")
    options = parser.parse_args()
    if unknown := set(options.benchmarks) - {*DETECTION, *OTHERS}:
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    plots = options.cache / "quick" if options.quick else options.plots
    halves = [options.half] if options.half else HALVES
    run = Run(options.data, options.cache, plots, options.quick, options.only, options.redo, halves)
    for name in options.benchmarks or DETECTION:
        import_module(f"benchmarks.{name}").main(run)


if __name__ == "__main__":
    main()
