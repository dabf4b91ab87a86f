"""Telling the user what a fit or a reader decided."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_silent = ContextVar("silent", default=False)


@contextmanager
def silenced() -> Iterator[None]:
    """For trials, whose decisions are not the guard's. Unlike a warning filter, it is for this thread only."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


def note(message: str) -> None:
    """A warning that points at the caller's line. The command line prints it as a note."""
    if _silent.get():
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("rangead."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
