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


def store(days, seed=0, level=100, first_day=0):
    """Hourly, from a Monday. Sales follow the day and drop at weekends."""
    random, hours = np.random.default_rng(seed), 24 * first_day + np.arange(24 * days)
    pattern = (1 + 0.6 * np.sin((hours - 9) * np.pi / 12)) * np.where(hours // 24 % 7 < 5, 1, 0.45)
    sales, fridge = level * pattern * random.normal(1, 0.04, len(hours)), random.normal(4, 0.2, len(hours))
    moments = np.datetime64("2024-01-01", "us") + hours * np.timedelta64(1, "h")
    return pl.DataFrame({"time": moments, "sales": sales.round(2), "fridge": fridge.round(2)})


def stores(days, seed=0, first_day=0, levels=(50, 200, 800)):
    parts = (store(days, [seed, level], level, first_day).with_columns(store=pl.lit(f"S{level}")) for level in levels)
    return pl.concat(parts).sort("time", maintain_order=True)


def on_days(first, last=None):
    return (pl.col("time").dt.ordinal_day() - 1).is_between(first, first if last is None else last)


def where(table, condition, **cells):
    return table.with_columns(pl.when(condition).then(new).otherwise(name).alias(name) for name, new in cells.items())
