"""One safetensors file: its arrays, and JSON in its metadata that follows the schema.

Loading builds only the records of the schema, so a file runs no code.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rangead.format import version1
from rangead.format.schema import CLASSES, KINDS, RECORDS, VERSION, Array, Maybe
from rangead.support.atomic import PathLike, atomic_path
from rangead.version import __version__

FORMAT = "rangead"
MAX_HEADER_BYTES = 32 * 2**20  # far more than any real guard's names take
# Each turns the content and arrays of a file of this version into those of the next.
MIGRATIONS = {1: version1.upgrade}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

Arrays = dict[str, np.ndarray]


def write(path: PathLike, kind: str, parts: Sequence[Any]) -> None:
    """`parts` are in the order of the kind's keys."""
    arrays: Arrays = {}
    text = json.dumps(_encode_record(parts, KINDS[kind], "", arrays))
    if len(json.dumps(text)) > MAX_HEADER_BYTES - 2**20:
        raise ValueError(f"Cannot save {path}: its names take over {MAX_HEADER_BYTES // 2**20} MB.")
    metadata = dict(format=FORMAT, version=str(VERSION), writer=__version__, kind=kind, content=text)
    with atomic_path(path) as draft:
        draft.write_bytes(save(arrays, metadata | {"sha256": digest(metadata, arrays)}))


def kind_of(path: PathLike) -> str:
    """What a file holds, from its header alone."""
    return _open(path)[1]["kind"]


def read(path: PathLike, kind: str, model: Any = None, fingerprint: Any = None) -> list[Any]:
    """The parts, as today's classes. A migration may consult the `model` and take its `fingerprint`."""
    file, metadata = _open(path)
    if metadata["kind"] != kind:
        raise ValueError(f"{path} is of the kind {metadata['kind']!r}, not {kind!r}. Use rangead.load.")
    try:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if digest(metadata, arrays) != metadata["sha256"]:
            raise ValueError("its checksum does not match")
        content = json.loads(metadata["content"])
        for version in range(int(metadata["version"]), VERSION):
            content = MIGRATIONS[version](kind, content, arrays, model, fingerprint)
        return _decode_record(content, KINDS[kind], arrays)
    except (SafetensorError, *_DAMAGE) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error


def digest(metadata: dict[str, str], arrays: Arrays) -> str:
    checksum = hashlib.sha256((metadata.get("writer", "") + metadata["content"]).encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name}{array.dtype}{array.shape}".encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


def _open(path: PathLike) -> tuple[Any, dict[str, str]]:
    with Path(path).open("rb") as raw:
        header_bytes = int.from_bytes(raw.read(8), "little")
    try:
        if header_bytes > MAX_HEADER_BYTES:
            raise SafetensorError("its header is too large")
        file = safe_open(path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a rangead file ({error}).") from error
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not one that rangead saved.")
    version, kind, writer = (metadata.get(key, "")[:40] for key in ("version", "kind", "writer"))
    if version not in map(str, (*MIGRATIONS, VERSION)) or kind not in KINDS:
        raise ValueError(
            f"{path} is from a newer release (rangead {writer}, format version {version}, kind {kind!r}). "
            f"This is rangead {__version__}, which reads up to version {VERSION}. Upgrade rangead."
        )
    return file, metadata


def _encode_record(values: Sequence[Any], record: dict[str, Any], at: str, arrays: Arrays) -> Any:
    pairs = zip(record.items(), values, strict=True)
    return {key: _encode(value, form, f"{at}/{key}", arrays) for (key, form), value in pairs}


def _encode(value: Any, form: Any, at: str, arrays: Arrays) -> Any:
    match form:
        case Maybe(present):
            return None if value is None else _encode(value, present, at, arrays)
        case Array(dtype):
            arrays[at] = np.ascontiguousarray(value, dtype)
            return at
        case str():
            values = [getattr(value, field.name) for field in fields(CLASSES[form])]
            return _encode_record(values, RECORDS[form], at, arrays)
        case [each]:
            return [_encode(item, each, f"{at}/{index}", arrays) for index, item in enumerate(value)]
    return form(value) if form in (bool, int, float) else value


def _decode_record(content: Any, record: dict[str, Any], arrays: Arrays) -> list[Any]:
    return [_decode(content[key], form, arrays) for key, form in record.items()]


def _decode(value: Any, form: Any, arrays: Arrays) -> Any:
    match form:
        case Maybe(present):
            return None if value is None else _decode(value, present, arrays)
        case Array(dtype, rank) if arrays[value].ndim == rank:
            # Each is used once, so that a small file cannot stand for a huge detector.
            return arrays.pop(value).astype(dtype, casting="same_kind", copy=False)
        case str():
            return CLASSES[form](*_decode_record(value, RECORDS[form], arrays))
        case [each] if isinstance(value, list):
            return tuple(_decode(item, each, arrays) for item in value)
        case set() if value in form:
            return value
        case type() if isinstance(value, int | float if form is float else form):
            return value
    raise TypeError(f"expected {form}, found {str(value)[:40]}")
