"""What a saved file holds: every constant, option and array that a score depends on.

A record lists its keys and their types. A dataclass binds to one with `@stored`, field by field
in order, so renaming a class or a field changes no file. Any change here needs a new VERSION and
a migration, once the present version is released.

A type is a Python type, an Array, a record's name, a set of choices, `[type]` or `Maybe(type)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

VERSION = 2


@dataclass(frozen=True)
class Array:
    dtype: str
    rank: int


@dataclass(frozen=True)
class Maybe:
    present: Any


VECTOR, MATRIX, INDICES = Array("f4", 1), Array("f4", 2), Array("i8", 1)
DOUBLES, DOUBLE_MATRIX, RAMPS = Array("f8", 1), Array("f8", 2), Array("f4", 3)
NUMBER, WHOLE, TEXT, FLAG = Maybe(float), Maybe(int), Maybe(str), Maybe(bool)
_ROLES = {"hidden", "logits", "residual", "embedding", "message"} | {
    "forecast",
    "reading",
    "shape",
    "level",
    "calendar",
    "stuck",
}
_TAP = dict(name=str, channels=int, width=int, pooled=bool, averaged=bool, role=_ROLES)
_NETWORK_SOURCE = dict(
    columns=["column"],
    left_out=["skipped"],
    checks=["check"],
    spelling="spelling",
    options="table options",
    scaling="scaling",
    network="network",
)

RECORDS: dict[str, dict[str, Any]] = {
    "settings": dict(
        method={"auto", "paper"}, quantile=NUMBER, borders={"quantile", "iqr", "extrema"},
        factor=NUMBER, false_alarm_rate=NUMBER, confidence=NUMBER, neuron_fraction=NUMBER,
        contamination=NUMBER, max_neurons=WHOLE, max_rows=WHOLE, seed=int,
        localize=bool,
    ),
    "detector": dict(
        taps=["tap"], rows=int, borders=MATRIX, scale=MATRIX, views=["view"], fusion=Maybe("fusion"),
        ceiling=float, threshold="threshold", position_threshold=Maybe("threshold"),
        lengths=Maybe("lengths"), localizer=Maybe("localizer"),
    ),
    "localizer": dict(detector="detector", blur=float, power=float),
    "tap": _TAP,
    "view": dict(
        runs=Array("i8", 2), length_floor=float, ramps=RAMPS, centre=VECTOR, matrix=MATRIX,
        bias=VECTOR, low=MATRIX, high=MATRIX, squared=bool,
        kind={"groups", "patches", "tails", "favourites", "counts", "fixed"}, origin=VECTOR,
    ),
    "fusion": dict(
        weights=VECTOR, units=VECTOR, edges=VECTOR, gains=MATRIX, offsets=MATRIX, ramps=RAMPS, power=float,
        factors=VECTOR,
    ),
    "threshold": dict(reference=VECTOR, cut=float, tie=float, direct=Maybe(VECTOR), held=Maybe(MATRIX)),
    "lengths": dict(edges=VECTOR, offset=DOUBLES, spread=DOUBLES, floor=NUMBER, ceiling=float),
    "usual": dict(edges=INDICES, mean=VECTOR, spread=VECTOR, precision=MATRIX, values=MATRIX),
    "skipped": dict(name=str, reason=str),
    # Models.
    "plan": dict(
        taps=["model tap"], skipped=["skipped"], weights=str, precision=TEXT, arguments=Maybe([str]),
        rank=WHOLE, adapted=Maybe(["adapted"]), patches=Maybe("patch plan"),
    ),
    "patch plan": dict(taps=["patch tap"], axes=[int]),
    "patch tap": dict(tap="model tap", blur=float, stride=int, extra=int),
    "app": dict(plan="plan", module=str, method=str, call=TEXT, in_order=bool),
    "chat": dict(plan="plan", sample=[int], tokens="detector"),
    "texts": dict(app="app", model=str, column=TEXT),
    "images": dict(plan="plan", backbone="backbone"),
    "backbone": dict(
        name=str, library={"timm", "transformers", "onnx"}, width=int, height=int, mean=[float], spread=[float],
        channels_last=bool,
    ),
    "adapted": dict(name=str, sums=DOUBLES, rounding=float),
    "model tap": _TAP | dict(
        place=str, rank=int, batch_axis=int, channel_axis=int, folded=bool, mask=Maybe("mask"),
        at_input=bool, call=int, calls=int,
    ),
    "mask": dict(module=str, path=[object], rule={"equals", "differs", "tail", "length", "margin"}, value=int),
    # Tables and series.
    "table": _NETWORK_SOURCE | dict(target=Maybe("target"), header=[str], named=bool),
    "series": _NETWORK_SOURCE | dict(
        time=[str], dated=bool, sensors=["column"], interval=float, may_be_silent=bool, fleet="fleet",
        filters="filters", patterns=Maybe("patterns"), misfit_taps=["tap"],
    ),
    "column": dict(
        name=str, kind={"number", "category", "date"}, gaps={"never", "rare", "usual"}, categories=[str],
        counts=[int], keys=[str], indicators=int, prior_count=float, parts=[{"time", "weekday", "gap"}], since=TEXT,
        time_of_day=bool, stand_ins=[float], missing_words=[str], censored=bool,
    ),
    "check": dict(
        name=str, kind={"number", "date", "text"}, low=float, high=float, may_be_missing=bool, may_be_junk=bool,
        whole=bool, reductions=[[str]], forms=[str], growth=float, since=float,
    ),
    "spelling": dict(
        decimal=Maybe({".", ","}), day_first=FLAG, timezone=TEXT, usual_decimal=Maybe({".", ","}),
        usual_day_first=FLAG, usual_timezone=TEXT, missing=[str], synonyms=[[str]],
    ),
    "table options": dict(
        task={"auto", "classification", "regression"}, hidden_layer_sizes=Maybe([int]), epochs=WHOLE,
        learning_rate=float, ignore=[str], keep=[str], kinds=[[str]], missing=[[str]],
    ),
    # Kinds of input: 0 a number, 1 "is missing", 2 "equals the centre", 3 unchanged.
    "scaling": dict(source=INDICES, kind=INDICES, terms=DOUBLE_MATRIX, linear_reach=float),
    "network": dict(inputs=int, layers=["layer"], taps=["tap"]),
    "layer": dict(
        name=str, weights=MATRIX, bias=VECTOR, activation={"identity", "relu", "tanh", "logistic"},
        watched=Maybe({"before", "after"}), reads_inputs=bool,
    ),
    "target": dict(name=str, classes=[object], mean=float, spread=float),
    "fleet": dict(
        by=TEXT, names=[str], longest_gap=DOUBLES, centre=DOUBLE_MATRIX, scale=DOUBLE_MATRIX, slack=DOUBLE_MATRIX,
        levels=Array("f8", 3),
    ),
    "filters": dict(noise=DOUBLES, mean_spans=[int], noise_spans=[int], ordinary=DOUBLES),
    "patterns": dict(
        forecast=DOUBLE_MATRIX, shapes=["shapes"], spans=[int], relations=Array("f4", 4), calendar=Maybe("calendar"),
        longest_still=Array("i8", 2), units=Array("f4", 3),
    ),
    "shapes": dict(width=int, judged=int, means=Array("f4", 3)),
    "calendar": dict(cycle=float, origin=float, usual=Array("f4", 3), spread=Array("f4", 3), span=int),
    # What a daily job carries from run to run.
    "log": dict(moments=DOUBLES, clock=DOUBLES, readings=DOUBLE_MATRIX, failed=Array("?", 2)),
    "snapshots": dict(keys=[str], ends=INDICES, log="log", valid_until=DOUBLES, incidents=DOUBLE_MATRIX),
    "drift state": dict(
        chance=float, layers=[str], usual_share=float, jitter=float, pace=float, edges=DOUBLES,
        percentiles=DOUBLES, urn=DOUBLES, odds=DOUBLE_MATRIX, runs=DOUBLE_MATRIX, totals=DOUBLES,
        marks=INDICES,
    ),
}  # fmt: skip

_SOURCES = dict(torch="plan", tokens="plan", onnx="plan")
_SOURCES |= {kind: kind for kind in ("app", "chat", "images", "texts", "table", "series")}
# The top level of each kind of file.
KINDS: dict[str, dict[str, Any]] = {
    kind: dict(source=source, detector="detector", settings="settings", usual=Maybe("usual"))
    for kind, source in _SOURCES.items()
} | {
    "drift": dict(state="drift state"),
    "state": dict(belongs_to=[str], snapshots=["snapshots"], drift=Maybe("drift state"), files=[str]),
}

CLASSES: dict[str, type] = {}


def stored[Class: type[Any]](record: str) -> Callable[[Class], Class]:
    def bind(cls: Class) -> Class:
        if len(fields(cls)) != len(RECORDS[record]):
            raise TypeError(f"{cls.__name__} needs a field for each key of the record {record!r}.")
        CLASSES[record] = cls
        return cls

    return bind
