"""Small tables and series."""

import subprocess
import sys

import numpy as np
import polars as pl


def orders(rows=600, seed=0, start="2024-01-01"):
    random = np.random.default_rng(seed)
    quantity, price = random.integers(1, 9, rows), random.lognormal(5, 0.5, rows).round(2)
    placed = (
        np.datetime64(start, "s")
        + np.sort(random.integers(0, 60, rows)) * 86_400
        + random.integers(8 * 3600, 18 * 3600, rows)
    )
    return pl.DataFrame(
        {
            "order_id": np.arange(rows) + 10_000 * seed,
            "placed": placed.astype("datetime64[us]"),
            "city": random.choice(["Köln", "Lyon", "New York, NY"], rows),
            "express": random.random(rows) < 0.3,
            "quantity": quantity,
            "price": price,
            "total": (quantity * price).round(2),
            "discount": pl.Series(random.uniform(-5, 5, rows).round(1)).set(pl.Series(random.random(rows) < 0.2), None),
            "remark": [f"call back about item {i} soon" for i in random.integers(9999, size=rows)],
        }
    )


def changed(table, row, **cells):
    """The table with some cells of one row replaced. Text in a number column makes it text."""
    for name, cell in cells.items():
        column = pl.col(name).cast(pl.String) if isinstance(cell, str) else pl.col(name)
        table = table.with_columns(
            pl.when(pl.int_range(pl.len()) == row).then(pl.lit(cell)).otherwise(column).alias(name)
        )
    return table


def sensors(steps=3000, seed=0):
    random, time = np.random.default_rng(seed), np.arange(steps)
    pressure = np.sin(time / 7) + random.normal(0, 0.1, steps)
    moments = (np.datetime64("2024-01-01", "us") + time * 10**6).astype("datetime64[us]")
    return pl.DataFrame(
        {"time": moments, "pressure": pressure, "flow": 50 + 3 * pressure + random.normal(0, 0.2, steps)}
    )


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout
