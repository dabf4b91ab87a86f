"""A table guard as one ONNX graph, from the raw columns to the verdict."""

import numpy as np

from rangead.detector import Detector
from rangead.files import Spelling, listed
from rangead.onnx.graft import add_verdict, write_model
from rangead.onnx.symbols import Builder, Symbol
from rangead.support.atomic import PathLike
from rangead.support.notes import note
from rangead.tables.columns import CATEGORY, DATE, UNSEEN, Column, blanked, date_parts
from rangead.tables.network import ACTIVATIONS, INPUTS, Network, activate
from rangead.tables.scaling import EQUALS, IS_MISSING, NUMBER, Scaling, squash
from rangead.tables.source import TableSource
from rangead.tables.training import Target

ML = "ai.onnx.ml"
# A number more than this many deviations from zero loses its meaning in single precision.
SINGLE_PRECISION_REACH = 1e3


def export_table(source: TableSource, detector: Detector, path: PathLike) -> None:
    from onnx import helper

    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(ML, 3)]
    graph = helper.make_model(helper.make_graph([], "rangead", [], []), opset_imports=opsets, ir_version=8)
    xp = Builder(graph)
    raw = blanked(xp, _raw_values(xp, source), source.stand_ins)
    features, outputs = _forward(xp, source.network, _scale(xp, source.scaling, raw))
    add_verdict(xp, detector, _checked(xp, source, features))
    if source.target:
        _add_prediction(xp, source.target, outputs, len(source.network.layers[-1].bias))
    write_model(graph, path)
    if dates := [column.name for column in source.columns if column.kind == DATE]:
        note(f"ONNX cannot read dates. Pass {', '.join(map(repr, dates))} as seconds since 1970 on the local clock.")
    if others := [item.name for item in source.left_out if any(check.name == item.name for check in source.checks)]:
        note(f"The graph does not take {listed(others)}, so it lacks their plain checks.")


def _checked(xp: Builder, source: TableSource, features: Symbol) -> Symbol:
    """With NaN for a row that fails the check of a date among the graph's inputs."""
    for check in source.checks:
        if any(column.name == check.name for column in source.columns):
            moment = Symbol(xp, check.name, np.float64)
            features = xp.where(((moment < check.low) | (moment > check.high))[:, None], np.nan, features)
    return features


def _raw_values(xp: Builder, source: TableSource) -> Symbol:
    if not source.named:
        centre, slope = source.scaling.terms[:2]
        dtype = np.float32 if np.abs(centre * slope).max() < SINGLE_PRECISION_REACH else np.float64
        return xp.asarray(xp.input("input", dtype, ["rows", source.raw_size]), np.float64)
    given = {
        column.name: xp.input(column.name, object if column.kind == CATEGORY else np.float64, ["rows"])
        for column in source.columns
    }
    values, moments = [], {name: (seconds, seconds) for name, seconds in given.items()}
    for column in source.columns:
        if column.kind == CATEGORY:
            spellings = _spellings(column, source.spelling)
            table = dict(keys_strings=list(spellings), values_int64s=list(spellings.values()), default_int64=UNSEEN)
            codes = xp.node("LabelEncoder", given[column.name], dtype=np.int64, domain=ML, **table)
            values += [xp.asarray(codes, np.float64), xp.constant(column.rarity)[codes]]
        else:
            values += date_parts(xp, column, moments) if column.kind == DATE else [given[column.name]]
    return xp.stack(values, axis=1)


def _spellings(column: Column, spelling: Spelling) -> dict[str, int]:
    """The graph compares text exactly, so it lists each category in its usual letter cases."""
    spellings: dict[str, int] = {}
    for code, (key, written) in enumerate(zip(column.keys, column.categories, strict=True)):
        synonyms = [word for word, meaning in spelling.synonyms if meaning == key]
        alike = [written, *([key, *synonyms] if key else [*spelling.missing, "NaN"])]
        spellings |= {case(word): code for word in alike for case in (str, str.upper, str.title, str.capitalize)}
    return spellings


def _scale(xp: Builder, scaling: Scaling, raw: Symbol) -> Symbol:
    centre, slope, mean, gain, fill = scaling.terms
    kind, given = scaling.kind, raw[:, scaling.source]
    missing, value = xp.isnan(given), (given - centre) * slope
    value = xp.where(kind == NUMBER, squash(xp, value, scaling.linear_reach), value)
    value = xp.where(kind == EQUALS, given == centre, xp.where(kind == IS_MISSING, missing, value))
    return xp.asarray(xp.where(missing & (kind != IS_MISSING), fill, (value - mean) * gain), np.float32)


def _forward(xp: Builder, network: Network, inputs: Symbol) -> tuple[Symbol, Symbol]:
    values, watched = inputs, {INPUTS: inputs}
    for layer in network.layers:
        before = (inputs if layer.reads_inputs else values) @ layer.weights + layer.bias
        values = activate(xp, before, ACTIVATIONS.index(layer.activation))
        watched[layer.name] = values if layer.watched == "after" else before
    return xp.concatenate([watched[tap.name][:, : tap.width] for tap in network.taps], axis=1), values


def _add_prediction(xp: Builder, target: Target, outputs: Symbol, width: int) -> None:
    if target.classes:
        classes = xp.constant(target.classes, object if isinstance(target.classes[0], str) else None)
        xp.output("prediction", classes[xp.argmax(outputs, axis=1)], ["rows"])
    else:
        values = outputs * target.spread + target.mean
        xp.output("prediction", *((values[:, 0], ["rows"]) if width == 1 else (values, ["rows", width])))
