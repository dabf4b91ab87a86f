"""Real CSV files, through the commands and as frames."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import metrics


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


def main(run: Run) -> None:
    def read(name: str) -> pl.DataFrame:
        return pl.read_csv(run.data / "csv" / f"{name}.csv", infer_schema_length=None, try_parse_dates=True)

    folder, traffic = run.path("csv", "files").parent, read("nsl_kdd_train").filter(label="normal")
    attacks = scored(folder, traffic, read("nsl_kdd_test"), "--ignore", "label")
    normal, odd = attacks.filter(label="normal"), attacks.filter(pl.col("label") != "normal")
    taxis = read("taxis").sort("pickup")
    later = scored(folder, taxis[:4000], taxis[4000:])
    results = [
        metrics(normal["score"], odd["score"])["auroc"],
        odd["is_anomaly"].mean(),
        normal["is_anomaly"].mean(),
        later["is_anomaly"].mean(),
    ]
    show(
        "The commands",
        ["NSL-KDD AUROC", "attacks flagged", "normal rows flagged", "later taxi rides flagged"],
        [results],
    )
    tables = {
        "nsl_kdd": traffic.drop("label"),
        "taxis": taxis,
        "titanic": read("titanic"),
        "penguins": read("penguins_raw"),
    }
    tables["wine_quality"] = pl.DataFrame(
        np.load(run.data / "regression" / "wine_quality_white.npz")["X"].astype(float)
    )
    show(
        "One corrupted cell",
        ["", "rows", "flagged", "first reason is right"],
        [[name, *first_reasons(table)] for name, table in tables.items()],
    )
