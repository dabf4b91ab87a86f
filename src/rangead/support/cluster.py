"""Running a job over the shards of a Ray dataset. Ray does all scheduling and transport."""

import logging
import os
from collections.abc import Callable
from functools import reduce
from typing import Any

from rangead.support.extras import require

FAN_IN = 4  # results merged by one task; the merge is a tree, so no machine holds them all


def is_dataset(data: object) -> bool:
    return type(data).__module__.startswith("ray.data")


def start() -> None:
    """Join the cluster at RAY_ADDRESS. Without one, start a local Ray that listens on loopback and reports nothing."""
    require("ray", "ray")
    import ray

    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray otherwise swaps a loopback address for the machine's own. The variable is for its child processes.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    quiet: dict[str, Any] = {"include_dashboard": False, "logging_level": logging.WARNING}
    ray.init("local", _node_ip_address="127.0.0.1", **quiet)


def settled(data: Any) -> Any:
    """A Ray dataset read once and in order, so that each row keeps its number. Other data as it is.

    Reading finishes here, so it never waits for a core that a shard's task holds.
    """
    if not is_dataset(data):
        return data
    start()
    options = data.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        return data.materialize()
    finally:
        options.preserve_order = before


def workers_for(gpus: float) -> int:
    import ray

    resources = ray.cluster_resources()
    return max(1, int(resources.get("GPU", 0) / gpus if gpus else resources.get("CPU", 1)))


def gather[Result](
    data: Any,
    job: Callable[[Any, int], Result],
    merge: Callable[[Result, Result], Result],
    shards: int | None = None,
    gpus: int = 0,
) -> Result:
    """`job(shard, the number of its first row)`, merged over all shards. Local data is one shard."""
    if not is_dataset(data):
        return job(data, 0)
    import ray

    rows = data.count()
    count = max(1, min(shards or min(data.num_blocks(), workers_for(gpus)), rows))
    starts = [rows * index // count for index in range(count)]
    parts = data.split_at_indices(starts[1:]) if count > 1 else [data]
    call = ray.remote(num_gpus=gpus)(lambda function, *arguments: function(*arguments))
    shared_job, merge_all = ray.put(job), ray.put(lambda *results: reduce(merge, results))
    results = [call.remote(shared_job, *shard) for shard in zip(parts, starts, strict=True)]
    while len(results) > 1:
        groups = (results[at : at + FAN_IN] for at in range(0, len(results), FAN_IN))
        results = [call.remote(merge_all, *group) for group in groups]
    return ray.get(results[0])
