"""The saved file: safetensors arrays, and JSON that says how they form dataclasses.

Loading builds only the classes that the caller's type annotations name, so a file runs no code.
"""

import hashlib
import json
import types
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rangead.core.files import PathLike, atomic_path

FORMAT, VERSION = "rangead", 1
MAX_HEADER_BYTES = 32 * 2**20

Saved = TypeVar("Saved")


def write(path: PathLike, kind: str, content: Any) -> None:
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_encode(content, "", arrays))
    metadata = {"format": FORMAT, "version": str(VERSION), "kind": kind, "content": text}
    if len(json.dumps(text)) > MAX_HEADER_BYTES - 2**20:
        raise ValueError(f"Cannot save {path}: its names take over {MAX_HEADER_BYTES // 2**20} MB.")
    with atomic_path(path) as draft:
        save_file(arrays, draft, metadata | {"sha256": _digest(text, arrays)})


def kind_of(path: PathLike) -> str:
    """What a file holds, from its header alone."""
    return _open(path)[1].get("kind", "")


def read(path: PathLike, cls: type[Saved], part: str | None = None) -> Saved:
    """The whole content, or just its field `part`."""
    file, metadata = _open(path)
    try:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(metadata["content"], arrays) != metadata["sha256"]:
            raise ValueError("its checksum does not match")
        whole = json.loads(metadata["content"])
        content: Saved = _decode(whole[part] if part else whole, cls, arrays)
    except (
        SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    return content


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
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version', '')[:20]}, and this rangead reads "
            f"version {VERSION}. Upgrade rangead to open a newer file."
        )
    return file, metadata


def _digest(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name] = np.ascontiguousarray(value)
        return name
    if is_dataclass(value):
        return {
            f.name: _encode(getattr(value, f.name), f"{name}/{f.name}", arrays)
            for f in fields(value)
        }
    if isinstance(value, tuple):
        return [_encode(item, f"{name}/{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, cls: Any, arrays: dict[str, np.ndarray]) -> Any:
    if get_origin(cls) is types.UnionType:  # always `X | None`
        return None if value is None else _decode(value, get_args(cls)[0], arrays)
    if cls is np.ndarray:
        return arrays.pop(value)  # used once, so a small file cannot stand for a huge detector
    if is_dataclass(cls) and isinstance(cls, type):
        hints = get_type_hints(cls)
        return cls(**{name: _decode(item, hints[name], arrays) for name, item in value.items()})
    if get_origin(cls) is tuple:
        return tuple(_decode(item, get_args(cls)[0], arrays) for item in value)
    if cls is not Any and not isinstance(value, int | float if cls is float else cls):
        raise TypeError(f"expected {cls.__name__}, found {type(value).__name__}")
    return value
