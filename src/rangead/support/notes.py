"""Telling the user what a fit or a reader decided."""

import inspect
import warnings


def note(message: str) -> None:
    """A warning that points at the caller's line. The command line prints it as a note."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("rangead."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
