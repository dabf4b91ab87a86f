"""Fitting and scoring over a `ray.data.Dataset`. Ray does all scheduling and transport."""

import copy
import inspect
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rangead.core.extras import require
from rangead.core.fitting import fit_detector, new_state
from rangead.core.settings import Settings
from rangead.core.state import FitState
from rangead.core.threshold import rows_needed
from rangead.tabular.cells import Spelling
from rangead.tabular.fitting import Recipe, fit_table, sample_size, split_rows
from rangead.tabular.model import TableModel
from rangead.tabular.reading import parquet_files
from rangead.tabular.schema import raw_values, select
from rangead.tabular.scoring import beside, score_frame

require("ray", "ray")
import ray  # noqa: E402
import ray.data  # noqa: E402

MODEL_ROWS, TABLE_ROWS = 64, 32_768
# States merged by one task; the merge is a tree, so no machine holds them all.
FAN_IN = 4
_KEY = "rangead_key"


def start() -> None:
    """Join the cluster at RAY_ADDRESS. Without one, start a local Ray that listens on loopback and reports nothing."""
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray otherwise swaps a loopback address for the machine's own. The variable is for its child processes.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(
        "local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        logging_level=logging.WARNING,
    )


def score(
    guard: Any,
    dataset: Any,
    *,
    workers: int | None = None,
    num_gpus: float = 0,
    batch_size: int | None = None,
) -> Any:
    """The dataset with score, p_value and is_anomaly added (and reasons, for a table), by a pool of actors.

    Args:
        guard: A fitted `RangeAD`, or the `Monitor` of a PyTorch model.
        workers: Actors; by default one for each core (or GPU) of the cluster.
        num_gpus: GPUs for each actor, which moves its model there.
    """
    start()
    if hasattr(guard, "model_"):
        spelling = guard.model_.spelling(guard.decimal, guard.day_first)
        return _pool(
            dataset,
            _TableScorer,
            (guard.model_, spelling),
            "pyarrow",
            batch_size or TABLE_ROWS,
            workers,
            num_gpus,
        )
    if not hasattr(guard, "plan"):
        raise TypeError(
            f"Expected a fitted RangeAD or the Monitor of a PyTorch model, got {type(guard).__name__}."
        )
    return _pool(
        dataset,
        _ModelScorer,
        (ray.put(guard), num_gpus > 0),
        "numpy",
        batch_size or MODEL_ROWS,
        workers,
        num_gpus,
    )


def score_parquet(
    model: TableModel, source: Path, output: Path, spelling: Spelling
) -> tuple[int, int]:
    """Score a folder of Parquet files into a new folder; the rows, and those flagged."""
    if output.exists():
        raise ValueError(f"--ray writes a new folder, and {output} exists.")
    files = [str(path.resolve()) for path in parquet_files(source)]
    sample = pl.read_parquet(files[0], n_rows=1000)
    # So that a missing column fails here, plainly.
    verdict = score_frame(model, sample, spelling)[0]
    flags = beside(sample, verdict).columns[sample.width + verdict.columns.index("is_anomaly")]
    start()
    draft = output.resolve().with_name(f".{output.name}.{secrets.token_hex(4)}.partial")
    try:
        rows = ray.data.read_parquet(files, partitioning=None)
        _pool(rows, _TableScorer, (model, spelling), "pyarrow", TABLE_ROWS, None, 0).write_parquet(
            str(draft)
        )
        draft.mkdir(exist_ok=True)
        counts = (
            pl.scan_parquet(written, glob=False).select(pl.len(), pl.sum(flags)).collect().row(0)
            if (written := list(draft.iterdir()))
            else (0, 0)
        )
        draft.rename(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return counts[0], counts[1]


def fit_model(
    model: Any, dataset: Any, layers: Any, calibration: Any, settings: Settings, shards: int | None
) -> Any:
    """As `rangead.fit`, with each shard observed by a task of its own."""
    from rangead.torch.batches import read_batches
    from rangead.torch.discovery import discover
    from rangead.torch.fitting import Observations, conclude, observe
    from rangead.torch.plan import check_model, leading_weight

    check_model(model)
    start()
    first = next(
        read_batches(model, [_model_inputs(model, dataset.take_batch(MODEL_ROWS))], "Probing")
    )
    plan, inputs_vary = discover(model, first, layers, settings)

    def observe_shard(shard: Any, number: int, own: Any) -> Observations:
        batches = (_model_inputs(own, batch) for batch in shard.iter_batches(batch_size=MODEL_ROWS))
        return observe(own, plan, read_batches(own, batches, "Fitting"), settings, number)

    seen = _merged(dataset, observe_shard, model, shards, int(leading_weight(model).is_cuda))
    if isinstance(calibration, ray.data.Dataset):
        calibration = (
            _model_inputs(model, batch) for batch in calibration.iter_batches(batch_size=MODEL_ROWS)
        )
    return conclude(model, plan, seen, calibration, settings, inputs_vary)


def fit_table_model(
    dataset: Any, target: str | None, recipe: Recipe, spelling: Spelling, notes: list[str]
) -> TableModel:
    """A uniform sample gives the columns, the network and the threshold; every other row sets the ranges."""
    if not isinstance(target, str | None):
        raise TypeError("With a Ray dataset, y is the name of the target column.")
    start()
    settings = recipe.settings

    rows = dataset.materialize()
    count = rows.count()
    share = max(sample_size(len(rows.columns())), 3 * rows_needed(settings)) / max(count, 1)
    # Row numbers, drawn here, make the sample the same for a seed however the rows are sharded.
    chosen = np.sort(
        np.random.default_rng([settings.seed, 2]).choice(
            count, min(count, round(share * count)), replace=False
        )
    )
    numbered = rows.zip(ray.data.range(count).rename_columns({"id": _KEY})).materialize()
    picked = numbered.map_batches(
        lambda table: table.filter(np.isin(table[_KEY].to_numpy(), chosen)),
        batch_format="pyarrow",
        batch_size=None,
    )
    table = (
        pl.concat(
            pl.DataFrame(own)
            for own in picked.iter_batches(batch_format="pyarrow", batch_size=None)
        )
        .sort(_KEY)
        .drop(_KEY)
    )
    labels = select(table, [target])[target] if target else None
    model = fit_table(
        table if labels is None else table.drop(labels.name), labels, recipe, spelling, notes
    )
    held_out = split_rows(len(table), settings)[1]
    aside = chosen[held_out]

    def observe_shard(shard: Any, number: int, own: TableModel) -> FitState:
        state = new_state(own.network.taps, settings, number)
        for batch in map(
            pl.DataFrame, shard.iter_batches(batch_format="pyarrow", batch_size=TABLE_ROWS)
        ):
            raw = raw_values(
                own.columns,
                batch.filter(~np.isin(batch[_KEY].to_numpy(), aside)),
                copy.copy(spelling),
            )
            for features, _ in own.features(raw):
                state.add(features)
        return state

    model = replace(
        model,
        detector=fit_detector(
            _merged(numbered, observe_shard, model, None, 0), model.network.taps, settings, False
        ),
    )
    scores = model.judge(raw_values(model.columns, table[held_out], spelling))[0].score
    return replace(model, detector=model.detector.calibrated(scores, settings))


def _merged(
    dataset: Any,
    observe: Callable[[Any, int, Any], Any],
    subject: Any,
    shards: int | None,
    gpus: int,
) -> Any:
    # Reading finishes first, so that it never waits for a core that a shard's task holds.
    rows = dataset.materialize()
    parts = rows.split(shards or min(rows.num_blocks(), _workers(gpus)))
    task, shared = ray.remote(num_gpus=gpus)(observe), ray.put(subject)
    states = [task.remote(part, number, shared) for number, part in enumerate(parts)]
    merge = ray.remote(lambda *own: reduce(lambda first, second: first.merge(second), own))
    while len(states) > 1:
        states = [merge.remote(*states[at : at + FAN_IN]) for at in range(0, len(states), FAN_IN)]
    return ray.get(states[0])


def _workers(gpus: float) -> int:
    resources = ray.cluster_resources()
    return max(1, int(resources.get("GPU", 0) / gpus if gpus else resources.get("CPU", 1)))


def _pool(
    dataset: Any,
    scorer: type,
    arguments: Sequence[Any],
    form: str,
    rows: int,
    workers: int | None,
    gpus: float,
) -> Any:
    # Actors that reserved cores could leave no whole one for reading and writing, and all would wait.
    return dataset.map_batches(
        scorer, fn_constructor_args=arguments, batch_format=form, batch_size=rows, num_cpus=0, num_gpus=gpus,
        compute=ray.data.ActorPoolStrategy(size=workers or _workers(gpus)),
    )  # fmt: skip


def _model_inputs(model: Any, batch: dict[str, np.ndarray]) -> Any:
    """Columns named as the model's arguments, or else the one column that is not a label."""
    named = {
        name: batch[name] for name in inspect.signature(model.forward).parameters if name in batch
    }
    candidates: list[str] = [name for name in ("data", "image", "features") if name in batch] or [
        name for name in batch if name not in ("id", "label", "labels")
    ]
    if not named and len(candidates) != 1:
        raise ValueError(
            f"Cannot tell which of the columns {', '.join(batch)} the model takes. Name them as its arguments."
        )
    return named or batch[candidates[0]]


class _TableScorer:
    def __init__(self, model: TableModel, spelling: Spelling) -> None:
        self.model, self.spelling = model, spelling

    def __call__(self, batch: Any) -> Any:
        table = pl.DataFrame(batch)
        added = beside(table, score_frame(self.model, table, self.spelling)[0])[
            :, table.width :
        ].to_arrow()
        for name, column in zip(added.column_names, added.columns, strict=True):
            batch = batch.append_column(name, column)
        return batch


class _ModelScorer:
    def __init__(self, monitor: Any, on_gpu: bool) -> None:
        self.monitor = ray.get(monitor).to("cuda" if on_gpu else "cpu")

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        report = self.monitor.score([_model_inputs(self.monitor.model, batch)]).numpy()
        return batch | {
            f"rangead_{name}" if name in batch else name: getattr(report, name)
            for name in ("score", "p_value", "is_anomaly")
        }
