"""`fit` and `load`, which hand over to the guard for the model or the file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Unpack, overload

from rangead.fitting import Options
from rangead.format import archive
from rangead.support.atomic import PathLike

if TYPE_CHECKING:
    from torch.nn import Module

    from rangead.apps.monitor import AppMonitor
    from rangead.drift import DriftAlarm
    from rangead.images.guard import ImageGuard
    from rangead.language.chat import ChatMonitor
    from rangead.language.tokens import TokenMonitor
    from rangead.onnx.monitor import OnnxMonitor
    from rangead.series.detector import SeriesDetector
    from rangead.tables.estimator import RangeAD
    from rangead.torch.discovery import Layers
    from rangead.torch.monitor import Monitor

# Each token is a row, so a language model's neurons are capped to keep generation quick.
TOKEN_NEURONS = 4096
_GUARDS = dict(
    torch="torch.monitor:Monitor", tokens="language.tokens:TokenMonitor", onnx="onnx.monitor:OnnxMonitor",
    app="apps.monitor:AppMonitor", chat="language.chat:ChatMonitor",
    images="images.guard:ImageGuard", texts="apps.texts:TextMonitor",
    table="tables.estimator:RangeAD", series="series.detector:SeriesDetector", drift="drift:DriftAlarm",
)  # fmt: skip


class ImageOptions(Options, total=False):
    layers: Layers
    calibration: Any
    anomalies: Any
    localize: bool


class FitOptions(ImageOptions, total=False):
    shards: int | None


@overload
def fit(model: PathLike, normal_data: Any, **options: Unpack[FitOptions]) -> OnnxMonitor: ...
@overload
def fit(model: Any, normal_data: Any, *, call: Callable[..., Any], **options: Unpack[FitOptions]) -> AppMonitor: ...
@overload
def fit(model: Module, normal_data: Sequence[str], **options: Unpack[FitOptions]) -> AppMonitor: ...
@overload
def fit(model: Module, normal_data: Any, **options: Unpack[FitOptions]) -> Monitor: ...
@overload
def fit(model: Callable[..., Any], normal_data: Any, **options: Unpack[FitOptions]) -> AppMonitor: ...
def fit(model: Any, normal_data: Any, *, call: Callable[..., Any] | None = None, **options: Unpack[FitOptions]) -> Any:
    """Record a model's normal ranges in one pass, and return a monitor that checks them.

    >>> import torch, rangead
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    >>> monitor = rangead.fit(model.eval(), torch.randn(1000, 4))
    >>> output, report = monitor(torch.tensor([[0.1, 0.0, -0.3, 0.2], [9.0, 0.0, -7.0, 0.2]]))
    >>> report.is_anomaly.tolist()
    [False, True]

    Args:
        model: A `torch.nn.Module` in eval mode, the path of an .onnx file, a Hugging Face
            pipeline or a SentenceTransformer.
        normal_data: A tensor, an array, a Dataset, a DataLoader, a Ray dataset or any iterable
            of batches. A batch is a tensor, `(x, y)`, or a dict of keyword arguments. For a pipeline
            or a SentenceTransformer, the raw inputs, such as texts.
        call: The function that your app calls instead of the model, such as `model.generate`. The
            guard is then called as that function is.
        method: "auto", or "paper", whose score is exactly the paper's Eq. 1.
        layers: Names, glob patterns or module types, each watched at its output.
        quantile: The paper's sigma: 0.01 for "paper", 0.001 for "auto". 0 is minimum and maximum.
        borders: "quantile", "iqr" (the quartiles) or "extrema" (minimum and maximum).
        factor: The paper's t for "iqr" (0.9) and "extrema" (0.001): each border moves out by
            this share of the interval.
        false_alarm_rate: 1% by default, or the lowest rate that few rows can support.
        confidence: Make the rate an upper bound that holds with this probability.
        neuron_fraction: Instead, alarm when more than this share of neurons is outside.
        contamination: Instead, flag this share of the calibration rows.
        calibration: Normal data that sets the threshold; best is data that the model was not
            trained on. Without it, a random share of `normal_data` is held out.
        anomalies: Inputs that are known to be bad, in any form of `normal_data`. Ten are enough to
            catch more of their kind. The false-alarm rate stays as it is.
        localize: Check each position of an image or a signal too. That catches small defects, and
            gives the Report a `position_score` and a `position_is_anomaly`.
        max_neurons: Watch at most this many neurons.
        max_rows: Rows to keep in memory; by default those that fit in 256 MB.
        shards: For a Ray dataset, the tasks to fit in; by default one for each core or GPU.
        seed: For the hold-out and the sample.
    """
    if isinstance(model, str | os.PathLike):
        if call is not None:
            raise ValueError("An ONNX graph has one entry point, so it takes no call=.")
        return _guard_class("onnx").fit(model, normal_data, **options)
    if call is not None or resolve_name("rangead.apps.app:is_app")(model, normal_data):
        return _guard_class("app").fit(model, normal_data, call=call, **options)
    return _guard_class("torch").fit(model, normal_data, **options)


@overload
def fit_tokens(
    model: Module, normal_data: Any, tokenizer: None = None, **options: Unpack[FitOptions]
) -> TokenMonitor: ...
@overload
def fit_tokens(
    model: Module, normal_data: Any, tokenizer: Callable[..., Any], **options: Unpack[FitOptions]
) -> ChatMonitor: ...
def fit_tokens(model: Module, normal_data: Any, tokenizer: Any = None, **options: Unpack[FitOptions]) -> Any:
    """Guard a causal language model token by token.

    With a `tokenizer`, each item of `normal_data` is a user's message or a list of chat messages, and
    the verdict is on the meaning of the user's last message. Without one, it yields batches with
    `input_ids` and perhaps `attention_mask`, and the verdict is on whole sequences. The options are
    those of `rangead.fit`; `max_neurons` is 4,096 by default.
    """
    options = {"max_neurons": TOKEN_NEURONS, **options}
    if tokenizer is None:
        return _guard_class("tokens").fit(model, normal_data, **options)
    return _guard_class("chat").fit(model, normal_data, tokenizer=tokenizer, **options)


def fit_images(
    images: PathLike | Iterable[PathLike],
    model: PathLike | None = None,
    *,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **options: Unpack[ImageOptions],
) -> ImageGuard:
    """Learn what good images look like from their files, with a pretrained model.

    Args:
        images: A folder, which is searched with its subfolders, or a list of folders and files.
        model: The name of a timm or Hugging Face model, or the path of an .onnx file.
        size: Images are stretched to about this many pixels squared, in the shape that most of them have.
        mean: What is taken off each colour, on a scale from 0 to 1. By default the model's own, or ImageNet's.
        std: What each colour is then divided by.
        options: Those of `rangead.fit`, with `localize=True` as the default.
    """
    return _guard_class("images").fit(images, model, size, mean, std, **options)


@overload
def load(path: PathLike, model: None = None) -> RangeAD | SeriesDetector | DriftAlarm: ...
@overload
def load(path: PathLike, model: PathLike) -> OnnxMonitor: ...
@overload
def load(path: PathLike, model: Module) -> Monitor | TokenMonitor | AppMonitor: ...
@overload
def load(path: PathLike, model: Module, *, tokenizer: Any) -> ChatMonitor: ...
@overload
def load(path: PathLike, model: Any, *, call: Callable[..., Any] | None = None) -> AppMonitor: ...
def load(path: PathLike, model: Any = None, *, call: Callable[..., Any] | None = None, tokenizer: Any = None) -> Any:
    """Open a saved monitor (with the model it was fitted on), detector or drift alarm.

    A guard of images or of a file of texts opens its model itself; `model` can say where that has moved.
    A function that was given as `call`, and a `tokenizer`, are not saved, so pass them again.
    Each class has a `load` of its own too, whose result an editor knows exactly.
    """
    kind = archive.kind_of(path)
    if kind == "state":
        raise ValueError(f"{path} is the state of a job, not a guard. Pass it to `rangead score` with --state.")
    if kind not in ("images", "texts") and (model is not None) != (kind not in ("table", "series", "drift")):
        problem = "guards a model: call load(path, model)" if model is None else "needs no model: call load(path)"
        raise ValueError(f"{path} {problem}.")
    guard = _guard_class(kind)
    extras = {name: value for name, value in dict(call=call, tokenizer=tokenizer).items() if value is not None}
    for name in extras.keys() - set(getattr(guard, "extras", ())):
        raise ValueError(f"{path} was fitted without {name}=, so leave it out.")
    return guard.load(path) if model is None else guard.load(path, model, **extras)


def _guard_class(kind: str) -> Any:
    return resolve_name(f"rangead.{_GUARDS[kind]}")
