"""A table guard as one ONNX graph, from the raw columns to the verdict."""

import warnings

import numpy as np
from onnx import helper

from rangead.core.files import PathLike
from rangead.onnx.graft import add_verdict, write_model
from rangead.onnx.symbols import Builder, Symbol
from rangead.tabular.cells import MISSING
from rangead.tabular.model import TableModel, Target
from rangead.tabular.network import AFTER_ACTIVATION, Network, activate
from rangead.tabular.scaling import EQUALS, IS_MISSING, NUMBER, Scaling, squash
from rangead.tabular.schema import CATEGORY, DATE, SYNONYMS, UNSEEN, Column, date_parts

ML = "ai.onnx.ml"
# A number more than this many deviations from zero loses its meaning in single precision.
SINGLE_PRECISION_REACH = 1e3


def export_table(model: TableModel, path: PathLike) -> None:
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(ML, 3)]
    graph = helper.make_model(
        helper.make_graph([], "rangead", [], []), opset_imports=opsets, ir_version=8
    )
    xp = Builder(graph)
    features, outputs = _forward(
        xp, model.network, _scale(xp, model.scaling, _raw_values(xp, model))
    )
    add_verdict(xp, model.detector, features)
    if model.target:
        _add_prediction(xp, model.target, outputs, len(model.network.layers[-1].bias))
    write_model(graph, path)
    if dates := [column.name for column in model.columns if column.kind == DATE]:
        message = f"ONNX cannot read dates. Pass {', '.join(map(repr, dates))} as seconds since 1970 (UTC)."
        warnings.warn(message, stacklevel=3)


def _raw_values(xp: Builder, model: TableModel) -> Symbol:
    if not model.named:
        centre, slope = model.scaling.terms[:2]
        dtype = np.float32 if np.abs(centre * slope).max() < SINGLE_PRECISION_REACH else np.float64
        return xp.asarray(xp.input("input", dtype, ["rows", model.raw_size]), np.float64)
    given = {
        own.name: xp.input(own.name, object if own.kind == CATEGORY else np.float64, ["rows"])
        for own in model.columns
    }
    values = []
    for column in model.columns:
        if column.kind == CATEGORY:
            spellings = _spellings(column)
            table = {
                "keys_strings": list(spellings),
                "values_int64s": list(spellings.values()),
                "default_int64": UNSEEN,
            }
            codes = xp.node("LabelEncoder", given[column.name], dtype=np.int64, domain=ML, **table)
            values += [xp.asarray(codes, np.float64), xp.constant(column.rarity)[codes]]
        else:
            values += date_parts(xp, column, given) if column.kind == DATE else [given[column.name]]
    return xp.stack(values, axis=1)


def _spellings(column: Column) -> dict[str, int]:
    """The graph compares text exactly, so it lists each category in its usual letter cases."""
    spellings: dict[str, int] = {}
    for (key, code), written in zip(column.keys.items(), column.categories, strict=True):
        alike = (
            [key, *(own for own, meaning in SYNONYMS.items() if meaning == key)]
            if key
            else [*MISSING, "NaN"]
        )
        spellings |= {
            case(own): code
            for own in (*alike, written)
            for case in (str, str.upper, str.title, str.capitalize)
        }
    return spellings


def _scale(xp: Builder, scaling: Scaling, raw: Symbol) -> Symbol:
    centre, slope, mean, gain, fill = scaling.terms
    kind, given = scaling.kind, raw[:, scaling.source]
    missing, value = xp.isnan(given), (given - centre) * slope
    value = xp.where(kind == NUMBER, squash(xp, value), value)
    value = xp.where(
        kind == EQUALS, xp.equal(given, centre), xp.where(kind == IS_MISSING, missing, value)
    )
    return xp.asarray(
        xp.where(missing & (kind != IS_MISSING), fill, (value - mean) * gain), np.float32
    )


def _forward(xp: Builder, network: Network, inputs: Symbol) -> tuple[Symbol, Symbol]:
    values, watched = inputs, {"columns": inputs}
    for layer in network.layers:
        before = (inputs if layer.reads_inputs else values) @ layer.weights + layer.bias
        values = activate(xp, before, layer.activation)
        watched[layer.name] = values if layer.watched == AFTER_ACTIVATION else before
    return xp.concatenate(
        [watched[tap.name][:, : tap.width] for tap in network.taps], axis=1
    ), values


def _add_prediction(xp: Builder, target: Target, outputs: Symbol, width: int) -> None:
    if target.classes:
        classes = xp.constant(
            target.classes, object if isinstance(target.classes[0], str) else None
        )
        xp.output("prediction", classes[xp.argmax(outputs, axis=1)], ["rows"])
    else:
        values = outputs * target.spread + target.mean
        xp.output(
            "prediction", *((values[:, 0], ["rows"]) if width == 1 else (values, ["rows", width]))
        )
