"""Scoring a `ray.data.Dataset`. `rangead.fit` and `RangeAD.fit` take one as it is."""

import secrets
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import polars as pl

from rangead.files import CellReader, TableFile, parquet_files, select, to_frame
from rangead.files.opening import kind_of
from rangead.guard import Guard
from rangead.models import batch
from rangead.models.guard import ModelGuard
from rangead.series.fleet import key_of
from rangead.series.source import SeriesSource
from rangead.series.steps import machines_of
from rangead.support.cluster import start, workers_for
from rangead.support.extras import require
from rangead.tables.guard import RowGuard
from rangead.tables.source import CLUSTER_ROWS

require("ray", "ray")
import ray  # noqa: E402
import ray.data  # noqa: E402
from ray.data.datasource import Partitioning, PartitionStyle  # noqa: E402

__all__ = ["score", "start"]

SHARE, SHARES_OF_A_WORKER = "rangead share", 4  # a fleet's machines are dealt into shares, by a column of this name


def score(
    guard: Guard[Any], dataset: Any, *, workers: int | None = None, num_gpus: float = 0, batch_size: int | None = None
) -> Any:
    """The dataset with score, p_value and is_anomaly added (and reasons, for a table), by a pool of actors.

    Args:
        guard: A fitted `RangeAD`, a `SeriesDetector` with `by`, or the monitor of a model.
        workers: Actors; by default one for each core (or GPU) of the cluster.
        num_gpus: GPUs for each actor, which moves its PyTorch model there.
    """
    if not isinstance(guard, Guard):
        raise TypeError(f"Expected a fitted RangeAD or the monitor of a model, got {type(guard).__name__}.")
    if isinstance(guard.source, SeriesSource):
        return _score_fleet(guard, guard.source, dataset, workers)
    start()
    scorer, shipped = (
        (_TableScorer, RowGuard.of(guard.fitted)) if isinstance(guard, RowGuard) else (_ModelScorer, guard)
    )
    # Actors that reserved cores could leave no whole one for reading and writing, and all would wait.
    return dataset.map_batches(
        scorer, fn_constructor_args=(ray.put(shipped), num_gpus > 0), batch_format=scorer.FORMAT,
        batch_size=batch_size or scorer.ROWS, num_cpus=0, num_gpus=num_gpus,
        compute=ray.data.ActorPoolStrategy(size=workers or workers_for(num_gpus)),
    )  # fmt: skip


def _score_fleet(guard: Guard[Any], source: SeriesSource, dataset: Any, workers: int | None) -> Any:
    """A machine's steps need its history, so all its rows go to one task, with those of some other machines."""
    if not (by := source.fleet.by) or not source.time:
        raise ValueError("Ray spreads machines over its workers, so a series must be fitted with by and time.")
    start()
    shipped, count = ray.put(RowGuard.of(guard.fitted)), SHARES_OF_A_WORKER * (workers or workers_for(0))

    def with_shares(rows: Any) -> Any:
        codes, names = machines_of(select(to_frame(rows), [by])[by])
        shares = np.array([crc32(key_of(name).encode()) % count for name in names], np.int64)
        return rows.append_column(SHARE, [shares[codes]])

    def score_share(rows: Any) -> Any:
        return _TableScorer(shipped, False)(rows.drop_columns(SHARE))

    shared = dataset.map_batches(with_shares, batch_format="pyarrow", batch_size=CLUSTER_ROWS)
    return shared.groupby(SHARE, num_partitions=count).map_groups(score_share, batch_format="pyarrow")


def score_parquet(guard: RowGuard, source: TableFile, output: Path) -> tuple[int, int]:
    """Score a folder of Parquet files into a new folder; the rows, and those flagged."""
    if output.exists():
        raise ValueError(f"--ray writes a new folder, and {output} exists.")
    folder, *others = source.paths
    if others or kind_of(folder) != "Parquet":
        raise ValueError("--ray scores one Parquet file, or one folder of them.")
    files = [str(path.resolve()) for path in (parquet_files(folder) if folder.is_dir() else [folder])]
    cells = CellReader(guard.source.spelling).told(source.stated)
    spelling = replace(cells.spelling, decimal=cells.decimal, day_first=cells.day_first, timezone=cells.timezone)
    guard = RowGuard.of(replace(guard.fitted, source=replace(guard.source, spelling=spelling)))
    # So that a missing column fails here, plainly.
    sample = next(source.batches(cells, (), "Reading"))[:1000]
    flags = next(guard.scored(sample))[0][:, sample.width :].select(pl.col(pl.Boolean)).columns[0]
    start()
    draft = output.resolve().with_name(f".{output.name}.{secrets.token_hex(4)}.partial")
    try:
        score(
            guard,
            ray.data.read_parquet(
                files, partitioning=Partitioning(PartitionStyle.HIVE, str(folder.resolve())), file_extensions=None
            ),
        ).write_parquet(str(draft))
        draft.mkdir(exist_ok=True)
        flagged = [pl.read_parquet(path, columns=[flags], glob=False)[flags] for path in draft.iterdir()]
        draft.rename(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return sum(map(len, flagged)), sum(int(part.sum()) for part in flagged)


class _TableScorer:
    FORMAT, ROWS = "pyarrow", CLUSTER_ROWS

    def __init__(self, guard: Any, _: bool) -> None:
        self.guard: RowGuard = ray.get(guard)

    def __call__(self, rows: Any) -> Any:
        added = pl.concat(scored[:, rows.num_columns :] for scored, _ in self.guard.scored(rows)).to_arrow()
        for name, column in zip(added.column_names, added.columns, strict=True):
            rows = rows.append_column(name, column)
        return rows


class _ModelScorer:
    FORMAT, ROWS = "numpy", batch.CLUSTER_ROWS

    def __init__(self, guard: Any, on_gpu: bool) -> None:
        self.guard: ModelGuard[Any] = ray.get(guard)
        self.guard.source.move_to("cuda" if on_gpu else "cpu")

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        source = self.guard.source
        with source.as_fitted(True):
            report = self.guard.report([batch.model_columns(rows, source.input_names)]).numpy()
        names = ("score", "p_value", "is_anomaly")
        return rows | {f"rangead_{name}" if name in rows else name: getattr(report, name) for name in names}
