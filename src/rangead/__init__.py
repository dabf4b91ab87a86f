"""Tell a deployed neural network when an input is unlike the data it knows."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rangead.version import __version__ as __version__

if TYPE_CHECKING:
    from rangead.api import fit as fit
    from rangead.api import fit_images as fit_images
    from rangead.api import fit_tokens as fit_tokens
    from rangead.api import load as load
    from rangead.apps.monitor import AppMonitor as AppMonitor
    from rangead.detector.report import PositionReport as PositionReport
    from rangead.detector.report import Report as Report
    from rangead.drift import DriftAlarm as DriftAlarm
    from rangead.evaluation import Evaluation as Evaluation
    from rangead.explanations.explanation import Explanation as Explanation
    from rangead.guard import Guard as Guard
    from rangead.images.guard import ImageGuard as ImageGuard
    from rangead.language.chat import ChatMonitor as ChatMonitor
    from rangead.language.tokens import TokenMonitor as TokenMonitor
    from rangead.onnx.monitor import OnnxMonitor as OnnxMonitor
    from rangead.page.page import write_report as write_report
    from rangead.series.detector import SeriesDetector as SeriesDetector
    from rangead.tables.estimator import RangeAD as RangeAD
    from rangead.torch.monitor import Monitor as Monitor
else:
    # Loaded on first use: torch, Numba and scikit-learn each take a while, and few callers need all.
    _HOMES = dict(
        fit="api", fit_tokens="api", load="api", Report="detector.report", DriftAlarm="drift",
        Explanation="explanations.explanation", Guard="guard", OnnxMonitor="onnx.monitor",
        write_report="page.page", SeriesDetector="series.detector", RangeAD="tables.estimator",
        Evaluation="evaluation", Monitor="torch.monitor", TokenMonitor="language.tokens",
        ChatMonitor="language.chat", AppMonitor="apps.monitor", PositionReport="detector.report",
        fit_images="api", ImageGuard="images.guard",
    )  # fmt: skip
    _NEEDS = dict(onnx="onnx", torch="torch", apps="torch", language="torch")
    _ABSENT = tuple(folder for folder, extra in _NEEDS.items() if not find_spec(extra))
    __all__ = [name for name, home in _HOMES.items() if not home.startswith(_ABSENT)]

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rangead' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"rangead.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
