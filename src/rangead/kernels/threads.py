"""Compiling kernels, and deciding when to run one on several threads."""

import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from rangead.kernels import rule

for _, _function in inspect.getmembers(rule, inspect.isfunction):
    register_jitable(_function)

_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy"}
kernel: Callable[[Any], Any] = numba.njit(**_OPTIONS)
# For small helpers of hot loops, where a call would cost as much as the work.
inline_kernel: Callable[[Any], Any] = numba.njit(forceinline=True, **_OPTIONS)
# For sums that are exact in any order, so that the compiler may vectorise them.
counting_kernel: Callable[[Any], Any] = numba.njit(forceinline=True, fastmath={"reassoc", "nsz"}, **_OPTIONS)
parallel_kernel: Callable[[Any], Any] = numba.njit(parallel=True, **_OPTIONS)
prange: Any = numba.prange

# Below this many values, waking a thread costs more than it saves.
WORTH_THREADS = 1 << 18
_MOST_THREADS = int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
# Held while the pool is in use, since not every threading layer allows two callers.
_pool = threading.Lock()
_caller = threading.local()


def _never_use_pool() -> None:
    """GNU OpenMP does not survive a fork, so a forked child stays on one thread."""
    _pool.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_use_pool)


def default_threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdigit() else _MOST_THREADS


def run(serial: Any, parallel: Any, work: int, threads: Callable[[], int], *args: Any) -> None:
    """Call `serial(0, 1, *args)`, or `parallel(parts, *args)` where that pays.

    Numba's OpenMP layer shares torch's thread pool, so the two never compete for cores.
    """
    parts = min(threads(), _MOST_THREADS) if work >= WORTH_THREADS else 1
    if parts < 2 or not _pool.acquire(blocking=False):
        serial(0, 1, *args)
        return
    try:
        if getattr(_caller, "parts", None) != parts:
            _start_pool()
            numba.set_num_threads(parts)
            _caller.parts = parts
        parallel(parts, *args)
    finally:
        _pool.release()


def _start_pool() -> None:
    # Starting the pool resets the calling thread's OpenMP thread count, which is torch's too.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()


@kernel
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts
