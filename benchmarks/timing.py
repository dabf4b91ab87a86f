"""Interleaved timing, and whole processes with their peak memory."""

import copy
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from torch import nn


def medians(*calls: Callable[[], object], seconds: float = 2, least: int = 3) -> list[float]:
    """Each call's median time. They take turns, in a shuffled order, so that all meet the same load."""
    for call in calls:
        call()
    random, times, deadline = (np.random.default_rng(0), [[] for _ in calls], time.perf_counter() + seconds)
    while len(times[0]) < least or time.perf_counter() < deadline:
        for index in random.permutation(len(calls)).tolist():
            start = time.perf_counter()
            calls[index]()
            times[index].append(time.perf_counter() - start)
    return [float(np.median(taken)) for taken in times]


def once(call: Callable[..., object], *args: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start, result


# A child starts with its parent's peak memory, so a small process stands between the two.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def process(*words: object) -> tuple[float, float]:
    """Seconds and peak megabytes of `python WORDS`."""
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, words)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, megabytes = map(float, done.stdout.split())
    return seconds, megabytes


def twin(model: nn.Module) -> nn.Module:
    """The same weights in memory under other modules, so that a monitor's hooks leave the original untouched."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def duration(seconds: float) -> str:
    size, unit = next(scale for scale in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= 0.9995 * scale[0])
    return f"{seconds / (size or 1e-6):.3g} {unit}"


def over(guarded: float, plain: float) -> str:
    return f"{guarded / plain - 1:+.1%}"
