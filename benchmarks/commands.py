"""Real CSV files, through the commands and as frames."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import metrics
from benchmarks.table_methods import pyod
from benchmarks.table_tasks import split


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "rangead", *map(str, words)], check=True, capture_output=True)


def scored(folder: Path, normal: pl.DataFrame, new: pl.DataFrame, *options: str) -> pl.DataFrame:
    normal.write_csv(folder / "normal.csv")
    new.write_csv(folder / "new.csv")
    command("fit", folder / "normal.csv", "-o", folder / "guard", *options)
    command("score", folder / "guard", folder / "new.csv", "-o", folder / "out.parquet")
    return pl.read_parquet(folder / "out.parquet")


def first_reasons(table: pl.DataFrame) -> list[object]:
    """Corrupt one cell of each unflagged held-out row; how often is that column the first reason?"""
    random, table = np.random.default_rng(0), table.sample(fraction=1, shuffle=True, seed=0)
    normal, rest = table[: len(table) * 2 // 3], table[len(table) * 2 // 3 :][:1000]
    detector = rangead.RangeAD(random_state=0).fit(normal)
    rest = rest.filter(detector.predict(rest) == 1).cast({pl.Int64: pl.Float64, pl.Boolean: pl.String})
    names = [name for name in rest.columns if name not in detector.left_out_ and not rest[name].dtype.is_temporal()]
    chosen = random.choice(names, len(rest))
    for name in names:
        wrong = pl.lit("zzz")
        if rest[name].dtype.is_numeric():  # 3 to 10 deviations, either way
            wrong = pl.col(name) + (normal[name].std() or 1) * random.uniform(3, 10, len(rest)) * random.choice(
                [-1, 1], len(rest)
            )
        rest = rest.with_columns(pl.when(pl.Series(chosen == name)).then(wrong).otherwise(name).alias(name))
    hits = [
        explanation.columns[0].column == name
        for explanation, name in zip(detector.explain(rest), chosen, strict=True)
        if explanation.is_anomaly
    ]
    return [len(rest), len(hits), float(np.mean(hits))]


def read(run: Run, name: str) -> pl.DataFrame:
    return pl.read_csv(run.data / "csv" / f"{name}.csv", infer_schema_length=None, try_parse_dates=True)


def nsl_kdd(run: Run) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The normal rows of its training part, and its test part."""
    return read(run, "nsl_kdd_train").filter(label="normal"), read(run, "nsl_kdd_test")


def attacks(run: Run, seed: int) -> list[float]:
    found = scored(run.path("csv", "files").parent, *nsl_kdd(run), "--ignore", "label", "--seed", str(seed))
    normal, odd = found.filter(label="normal"), found.filter(pl.col("label") != "normal")
    return [odd["is_anomaly"].mean(), normal["is_anomaly"].mean(), *metrics(normal["score"], odd["score"]).values()]


def isolation_forest(run: Run, seed: int) -> list[float]:
    """On the same columns, with its threshold at 1% of a fifth of the normal rows."""
    traffic, test = nsl_kdd(run)
    rows = pl.concat([traffic, test]).drop("label").to_dummies(pl.selectors.string()).to_numpy().astype(float)
    train, held = split(rows[: len(traffic)], 0.8)
    scores, odd = (
        (scorer := pyod("IForest", train, None, seed))(rows[len(traffic) :]),
        (test["label"] != "normal").to_numpy(),
    )
    flags = scores > np.quantile(scorer(held), 0.99)
    return [flags[odd].mean(), flags[~odd].mean(), *metrics(scores[~odd], scores[odd]).values()]


def main(run: Run) -> None:
    rows = []
    for name, method in {"rangead": attacks, "IForest": isolation_forest}.items():
        found = np.array(
            [run.cached(("NSL-KDD", name, seed), method, run, seed) for seed in range(1 if run.quick else 5)]
        )
        rows.append([name, *(f"{each.mean():.3f} ({each.min():.3f} to {each.max():.3f})" for each in found.T)])
    show("NSL-KDD, five seeds", ["", "attacks flagged", "normal test rows flagged", "caught at 1%", "AUROC"], rows)
    taxis, traffic = read(run, "taxis").sort("pickup"), nsl_kdd(run)[0]
    later = scored(run.path("csv", "files").parent, taxis[:4000], taxis[4000:])
    show("Taxi rides", ["later rides flagged"], [[later["is_anomaly"].mean()]])
    tables = {
        "nsl_kdd": traffic.drop("label"),
        "taxis": taxis,
        "titanic": read(run, "titanic"),
        "penguins": read(run, "penguins_raw"),
    }
    tables["wine_quality"] = pl.DataFrame(
        np.load(run.data / "regression" / "wine_quality_white.npz")["X"].astype(float)
    )
    show(
        "One corrupted cell",
        ["", "rows", "flagged", "first reason is right"],
        [[name, *first_reasons(table)] for name, table in tables.items()],
    )
