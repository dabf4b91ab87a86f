"""Series of TSB-AD, against the methods whose figures it publishes."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.stats import sem

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import Row, mean_of
from benchmarks.table_tasks import files
from benchmarks.vus import vus_pr

SUITES = {"one sensor": "tsb_u", "many sensors": "tsb_m"}
OURS = {"rangead, with hindsight": "hindsight", "rangead, live": "live"}
PEERS_SHOWN = 5


def evaluate(path: Path, seed: int) -> Row:
    """As TSB-AD does, it fits on a series' first steps and scores all. The alarm is judged on the later ones."""
    series = np.load(path)
    readings, labels, start = series["X"], series["y"] > 0, int(series["train"])
    guard, found = rangead.SeriesDetector(seed=seed).fit(readings[:start]), {}
    for name in OURS.values():
        report = guard.report(readings, hindsight=name == "hindsight")
        flags, odd = report.is_anomaly[start:], labels[start:]
        found[name] = vus_pr(report.score, labels, int(series["window"]))
        found |= {f"{name} caught": flags[odd].mean(), f"{name} false alarms": flags[~odd].mean()}
    return found


def main(run: Run) -> None:
    for title, suite in SUITES.items():
        published = pl.read_csv(run.data / "published" / f"{suite}_vus_pr.csv")
        halves: dict[str, dict[str, Row]] = {half: {} for half in run.halves}
        for half, path in run.halved(files(run, f"series/{suite}")):
            if row := mean_of(run.cached((suite, path.stem, seed), evaluate, path, seed) for seed in run.seeds):
                halves[half][path.stem] = row
        for half, rows in (item for item in halves.items() if item[1]):
            table = pl.DataFrame([row | {"file": name} for name, row in rows.items()]).join(published, "file")
            peers = sorted(published.columns[1:], key=lambda name: -(table[name].mean() or 0))
            peers = [name for name in peers if not table[name].has_nulls()]
            best = table[peers[0]]
            ranking = [[name, table[name].mean(), None, None, None, None] for name in peers[:PEERS_SHOWN]]
            for shown, name in OURS.items():
                alarms, lead = table[f"{name} false alarms"], (table[name] - best).to_numpy()
                place = 1 + sum(table[peer].mean() > table[name].mean() for peer in peers)
                figures = table[f"{name} caught"].mean(), alarms.median(), alarms.mean()
                row = f"{shown} (place {place} of {len(peers) + 1})", table[name].mean()
                ranking.append([*row, f"{lead.mean():+.3f} ± {sem(lead):.3f}", *figures])
            header = ["", "VUS-PR", "lead", "own threshold: caught", "false alarms: median", "mean"]
            show(
                f"TSB-AD, {title}, {half} half ({len(table)} series)", header, sorted(ranking, key=lambda row: -row[1])
            )
