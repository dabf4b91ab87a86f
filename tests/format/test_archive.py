import contextlib
import json
import tracemalloc

import numpy as np
import pytest
import torch
from models import cnn
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from test_saved_files import FOLDER, USES

import rangead
from rangead.format.archive import digest


@pytest.fixture
def saved(tmp_path):
    model, path = cnn(), tmp_path / "guard.safetensors"
    rangead.fit(model, torch.randn(60, 3, 4, 4)).save(path)
    return path, model


def test_truncated_foreign_and_newer_files(saved):
    path, model = saved
    whole, arrays, metadata = (path.read_bytes(), load_file(path), safe_open(path, "numpy").metadata())
    for content in (b"", whole[:5], whole[:200], whole[:-1], b"a,b\n1,2\n", b"\xff" * 99):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, or is not a rangead file"):
            rangead.load(path, model)
    for changed, message in (
        (None, "not one that rangead saved"),
        (metadata | {"version": "3", "writer": "7.1"}, r"newer release \(rangead 7.1.*Upgrade rangead"),
    ):
        save_file(arrays, path, changed)
        with pytest.raises(ValueError, match=message):
            rangead.load(path, model)


def test_any_flipped_byte_is_an_error(saved):
    path, model = saved
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    random = np.random.default_rng(0)
    for position in [*random.integers(header, size=200), *random.integers(len(whole), size=50)]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=path.name):
            rangead.load(path, model)


def test_crafted_arrays_never_reach_a_kernel(saved):
    path, model = saved
    arrays, metadata = load_file(path), safe_open(path, "numpy").metadata()
    refused = 0
    for name, array in arrays.items():
        for changed in (array[:0], array[..., :-1], array[None], array + 10**6, -array - 1):
            crafted = arrays | {name: np.ascontiguousarray(changed)}
            save_file(crafted, path, metadata | {"sha256": digest(metadata, crafted)})
            refused += 1
            with contextlib.suppress(ValueError):
                assert len(rangead.load(path, model)(torch.randn(9, 3, 4, 4))[1]) == 9
                assert changed.ndim == array.ndim
                refused -= 1
    assert refused > 2 * len(arrays)


def test_an_oversized_header_is_refused_unread(saved):
    path, model = saved
    header = json.dumps({"__metadata__": {"content": "x" * 40_000_000}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="header is too large"):
        rangead.load(path, model)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    path, model = saved
    before = path.read_bytes()

    def fail(_):
        raise OSError("disk full")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        rangead.load(path, model).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_load_says_when_it_needs_the_model(saved):
    with pytest.raises(ValueError, match=r"load\(path, model\)"):
        rangead.load(saved[0])


def mutations(content):
    """The content with each part in turn replaced by something that does not belong there."""
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            for changed in mutations(content[key]):
                copy = content.copy()
                copy[key] = changed
                yield copy
    yield from (None, -1, 10**15, "x", [], [[]] * 1000)


@pytest.mark.parametrize("kind", ["table", "series", "drift"])
def test_a_crafted_header_is_refused_or_harmless_in_little_memory(kind, tmp_path):
    original, path = FOLDER / f"{kind}.safetensors", tmp_path / "crafted"
    arrays, metadata = load_file(original), safe_open(original, "numpy").metadata()
    USES[kind](original)
    refused = 0
    tracemalloc.start()
    for text in [*map(json.dumps, mutations(json.loads(metadata["content"]))), "[" * 100_000][::-3]:
        save_file(arrays, path, metadata | {"content": text, "sha256": digest({"content": text}, arrays)})
        try:
            USES[kind](path)
        except ValueError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 10 and peak < 200e6
