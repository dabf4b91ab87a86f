"""Tell a deployed neural network when an input is unlike the data it knows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rangead.api import fit, load
    from rangead.core.drift import DriftAlarm
    from rangead.core.explanation import Explanation
    from rangead.core.result import Report
    from rangead.report.page import write_report
    from rangead.series.detector import SeriesDetector
    from rangead.tabular.estimator import RangeAD
    from rangead.torch.monitor import Monitor
    from rangead.torch.tokens import fit_tokens

__version__ = "0.1.0"
__all__ = [
    "DriftAlarm",
    "Explanation",
    "Monitor",
    "RangeAD",
    "Report",
    "SeriesDetector",
    "fit",
    "fit_tokens",
    "load",
    "write_report",
]

# Loaded on first use: torch, Numba and scikit-learn each take a while, and few callers need all.
_HOMES = {
    "fit": "api",
    "load": "api",
    "DriftAlarm": "core.drift",
    "Explanation": "core.explanation",
    "Report": "core.result",
    "write_report": "report.page",
    "SeriesDetector": "series.detector",
    "RangeAD": "tabular.estimator",
    "Monitor": "torch.monitor",
    "fit_tokens": "torch.tokens",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rangead' has no attribute {name!r}")
    return getattr(import_module(f"rangead.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
