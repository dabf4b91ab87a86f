"""Compiling kernels, and deciding when to run one on several threads."""

import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from rangead.kernels import rule

for _, _function in inspect.getmembers(rule, inspect.isfunction):
    register_jitable(_function)


class _OptionalCache(FunctionCache):
    """A cache only saves time, so a file that cannot be read or written is a miss."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a cut-off file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def _compiler(**options: Any) -> Callable[[Any], Any]:
    def compile_lazily(function: Any) -> Any:
        dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # no folder can be written to
            dispatcher._cache = _OptionalCache(function)
        return dispatcher

    return compile_lazily


kernel = _compiler()
# For small helpers of hot loops, where a call would cost as much as the work.
inline_kernel = _compiler(forceinline=True)
# For sums that need no fixed order, so that the compiler may vectorise them.
counting_kernel = _compiler(forceinline=True, fastmath={"reassoc", "nsz"})
parallel_kernel = _compiler(parallel=True)
prange: Any = numba.prange

# Below this many values, waking a thread costs more than it saves.
WORTH_THREADS = 1 << 18
_MOST_THREADS = int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
# Held while the pool is in use, since not every threading layer allows two callers.
_pool = threading.Lock()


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
        _start_pool()
        if (usual := numba.get_num_threads()) == parts:
            parallel(parts, *args)
            return
        try:  # the count is the calling thread's, whose other Numba code goes by it too
            numba.set_num_threads(parts)
            parallel(parts, *args)
        finally:
            numba.set_num_threads(usual)
    finally:
        _pool.release()


@cache
def _start_pool() -> None:
    # Starting the pool resets the calling thread's OpenMP thread count, which is torch's too.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()


@kernel
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts
