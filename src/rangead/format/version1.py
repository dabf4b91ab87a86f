"""From version 1, which rangead 0.1.0 wrote, to version 2.

Version 1 left its constants in the code. They are written out here as they were then, so they
must never follow today's.
"""

import hashlib
import re
import unicodedata
from typing import Any

import numpy as np

from rangead.support.signatures import parameters_of

Record = dict[str, Any]
Arrays = dict[str, np.ndarray]

CEILING, TIE, WINDOW = 1e4, 1e-4, 97
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "-", "?"]
SYNONYMS = {"yes": "true", "no": "false", "wahr": "true", "falsch": "false"}
MASK_NAMES = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask", "key_padding_mask")
# In a decoder, these layers read the encoder's positions.
CROSS_ATTENTION = r"(EncDecAttention|encoder_attn|cross_?att\w*)(\.self)?\.(k|v|key|value|c_attn)"


def upgrade(kind: str, old: Record, arrays: Arrays, model: Any, fingerprint: Any) -> Record:
    if kind == "drift":
        return {"state": old | dict(jitter=0.01, pace=100)}
    holder = old["table"] if kind == "series" else old
    settings = holder["detector"]["settings"] | dict(localize=False)
    detector = _detector(holder["detector"], arrays, fused=settings["method"] == "auto")
    if kind in ("table", "series"):
        source, usual = _table(holder, detector), holder["usual"]
    else:
        source = _graph(old, model, fingerprint) if kind == "onnx" else _plan(old["plan"], kind, model)
        source["taps"] = [a | b for a, b in zip(source["taps"], detector["taps"], strict=True)]
        source, usual = source | dict(rank=None, adapted=None, patches=None), old.get("columns")
    if kind == "tokens":
        spread, mean = old["lengths"]["spread"], old["lengths"]["mean"]
        detector["lengths"] = dict(offset=mean, spread=spread, floor=None, ceiling=CEILING)
        detector["position_threshold"] = detector["threshold"]
        detector["threshold"] = old["threshold"] | dict(tie=TIE, direct=None, held=None)
    if kind == "series":
        source |= _series(old, arrays)
        # The blame went to single filters, and now goes to a sensor's seven together.
        edges, filtered = arrays[usual["edges"]], 7 * len(old["sensors"])
        arrays[usual["edges"]] = np.append(edges[:filtered:7], edges[filtered:])
        arrays["offset"], arrays["spread"] = (np.append(arrays[old["allowance"]], 0), np.ones(WINDOW + 1))
        ceiling = detector["ceiling"]
        detector["lengths"] = dict(offset="offset", spread="spread", floor=0, ceiling=ceiling)
    if lengths := detector["lengths"]:  # there was an entry for every length
        lengths["edges"], arrays["edges"] = "edges", np.arange(1, len(arrays[lengths["offset"]]), dtype=np.float32)
    return dict(source=source, detector=detector, settings=settings, usual=usual)


def _detector(old: Record, arrays: Arrays, fused: bool) -> Record:
    views = []
    for view in old["views"]:
        arrays[name := f"{view['centre']} ramps"] = np.zeros((4, 0, len(arrays[view["centre"]])))
        arrays[f"{name} origin"], is_open = np.empty(0), arrays[view["high"]].max() > 1e20
        added = dict(ramps=name, squared=True, kind="fixed" if is_open else "groups", origin=f"{name} origin")
        views.append(view | added | dict(length_floor=1e-20 if view["unit"] else 0))
    # Each penalty's logarithm counted as it was, so its curve is one straight ramp.
    weights, units = arrays[old["fusion"]].T
    ramps, ones = np.tile(np.reshape([0, 0, 1e30, 1], (4, 1, 1)), len(units)), np.ones((1, len(units)))
    fusion = dict(
        weights=weights, units=units, edges=np.empty(0), gains=ones, offsets=0 * ones, ramps=ramps, factors=np.ones(1)
    )
    arrays |= {f"fusion {name}": values for name, values in fusion.items()}
    return old | dict(
        taps=[tap | dict(averaged=fused and tap["pooled"]) for tap in old["taps"]],
        views=views,
        fusion={name: f"fusion {name}" for name in fusion} | dict(power=1) if fused else None,
        ceiling=CEILING if fused else sum(tap["width"] for tap in old["taps"]),
        threshold=old["threshold"] | dict(tie=TIE if fused else 0, direct=None, held=None),
        position_threshold=None,
        lengths=None,
        localizer=None,
    )


def _table(old: Record, detector: Record) -> Record:
    activations, watched = ("identity", "relu", "tanh", "logistic"), (None, "before", "after")
    layers = [
        layer | dict(activation=activations[layer["activation"]], watched=watched[layer["watched"]])
        for layer in old["network"]["layers"]
    ]
    ignored = [item["name"] for item in old["left_out"] if item["reason"] == "ignored"]
    return old | dict(
        columns=list(map(_column, old["columns"])),
        checks=[],
        spelling=dict(
            decimal=None, day_first=None, usual_decimal=None, usual_day_first=old["day_first"],
            timezone=None, usual_timezone="UTC", missing=MISSING, synonyms=list(map(list, SYNONYMS.items())),
        ),
        options=dict(
            task="auto", hidden_layer_sizes=None, epochs=None, learning_rate=0.003, ignore=ignored, keep=[],
            kinds=[], missing=[],
        ),
        scaling=old["scaling"] | dict(linear_reach=3.0),
        network=old["network"] | dict(layers=layers, taps=detector["taps"]),
    )  # fmt: skip


def _series(old: Record, arrays: Arrays) -> Record:
    """A fleet of one, whose readings are taken as they stand. A trending sensor's level was free."""
    slack = np.where(arrays[old["filters"]["trending"]], np.inf, 0)[None]
    gaps, zeros = np.array([WINDOW * old["interval"]], float), np.zeros_like(slack)
    fleet = dict(longest_gap=gaps, centre=zeros, scale=zeros + 1, slack=slack, levels=zeros[None])
    arrays |= {f"fleet {name}": values for name, values in fleet.items()} | {"ordinary": np.empty(0)}
    return old | dict(
        time=[old["time"]] * (old["time"] is not None),
        sensors=list(map(_column, old["sensors"])),
        may_be_silent=False,
        fleet=dict(by=None, names=[""]) | {name: f"fleet {name}" for name in fleet},
        filters=old["filters"] | dict(mean_spans=[8, 32, 96], noise_spans=[24, 96], ordinary="ordinary"),
        patterns=None,
        misfit_taps=[],
    )


def _column(old: Record) -> Record:
    written = (unicodedata.normalize("NFKC", name).strip().lower() for name in old["categories"])
    keys = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", "" if name in MISSING else name) for name in written]
    indicators = min(24, sum(count > 1 for count in old["counts"]))
    return old | dict(
        keys=[SYNONYMS.get(key, key) for key in keys], gaps="usual" if old["may_be_missing"] else "never",
        indicators=indicators, prior_count=0.5, time_of_day=False, stand_ins=[], missing_words=[], censored=False,
    )  # fmt: skip


def _mask(module: str, name: str, true_is_padding: bool) -> Record:
    return dict(module=module, path=[name], rule="differs" if true_is_padding else "equals", value=0)


def _graph(old: Record, model: Any, fingerprint: Any) -> Record:
    taps = [
        tap
        | dict(place=tap["value"], at_input=False, call=0, calls=1)
        | dict(mask=tap["mask"] and _mask("", tap["mask"], tap.get("marker", False)))
        for tap in old["taps"]
    ]
    same = model is not None and _graph_fingerprint(model) == old["weights"]
    weights = fingerprint(model) if same else old["weights"]
    return old | dict(taps=taps, weights=weights, precision=None, arguments=None)


def _graph_fingerprint(model: Any) -> str:
    from onnx.numpy_helper import to_array

    digest = hashlib.sha256()
    for weights in model.graph.initializer:
        digest.update(to_array(weights).tobytes())
    for node in model.graph.node:
        digest.update(b"".join(item.t.raw_data for item in node.attribute) + node.op_type.encode())
    return digest.hexdigest()


def _plan(old: Record, kind: str, model: Any) -> Record:
    """Version 1 looked masks up in the model on every call, so the model says which each tap had."""
    modules = {} if model is None else dict(model.named_modules())
    readers = _mask_readers(modules)
    if padding := old.get("padding"):
        readers = readers | {"": _mask("", padding["name"], padding["marker"])}

    def mask_of(tap: Record) -> Record | None:
        if kind == "tokens":
            return _mask("", "attention_mask", False)
        if not (modules and readers and tap["pooled"] and tap["masked"]):
            return None
        earlier = [name for name in list(modules)[: 1 + list(modules).index(tap["module"])] if name in readers]
        if re.search(CROSS_ATTENTION, tap["module"]):
            earlier = [name for name in earlier if not _is_decoder(modules[name])]
        around = [name for name in earlier if name and f"{tap['module']}.".startswith(f"{name}.")]
        decoders = [name for name in earlier if _is_decoder(modules[name])]
        return readers[(around or decoders or [""] * ("" in readers) or earlier or list(readers))[-1]]

    taps = [
        tap | dict(place=tap["module"], folded=False, calls=calls, mask=mask_of(tap))
        for tap, calls in zip(old["taps"], old["calls"], strict=True)
    ]
    return old | dict(taps=taps, arguments=None)


def _mask_readers(modules: dict[str, Any]) -> dict[str, Record]:
    """The outermost modules that take a mask of a known name, and every encoder or decoder that does."""
    readers: dict[str, Record] = {}
    for name, module in modules.items():
        classes = {cls.__name__ for cls in type(module).__mro__}
        stack = classes & {"TransformerEncoder", "TransformerDecoder", "PreTrainedModel"}
        inside = any(name.startswith(f"{outer}.".lstrip(".")) for outer in readers)
        if stack or not inside:
            known = [n for n in parameters_of(type(module).forward) if n in MASK_NAMES]
            if known:
                readers[name] = _mask(name, known[0], known[0] != "attention_mask")
    return readers


def _is_decoder(module: Any) -> bool:
    return type(module).__name__.endswith("Decoder") or getattr(module, "is_decoder", False) is True
