"""Image files as a Source, in front of the source of a model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rangead.detector import Features, Tap
from rangead.faults import Trial
from rangead.images.reading import Unreadable, image_paths, read_pixels
from rangead.models.batch import Batch, batch_rows
from rangead.models.guard import ModelSource
from rangead.models.saved import Backbone, Images
from rangead.source import Source
from rangead.support.notes import note
from rangead.support.progress import track


@dataclass
class Photos:
    paths: list[Path]
    pixels: np.ndarray  # [input, row, column, colour], from 0 to 1
    problems: list[str]  # why a file could not be read, or ""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Photos:
        rows = np.arange(len(self))[rows]
        return Photos([self.paths[row] for row in rows], self.pixels[rows], [self.problems[row] for row in rows])

    @property
    def readable(self) -> np.ndarray:
        return np.array([not problem for problem in self.problems])

    @property
    def cells(self) -> pl.DataFrame:
        names = [(str(path), path.parent.name) for path in self.paths]
        texts = [[name.encode(errors="backslashreplace").decode() for name in pair] for pair in names]
        return pl.DataFrame(texts, dict(file=pl.String, folder=pl.String), orient="row")


def read_photos(paths: Sequence[Path], backbone: Backbone) -> Iterator[Photos]:
    size, rows = (backbone.width, backbone.height), batch_rows((1, 3, backbone.height, backbone.width), True)

    def read(path: Path) -> tuple[np.ndarray, str]:
        try:
            return read_pixels(path, size), ""
        except Unreadable as problem:
            return np.zeros((*size[::-1], 3), np.float32), str(problem) or "it is damaged"

    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(paths), rows):
            pixels, problems = zip(*pool.map(read, paths[start : start + rows]), strict=True)
            yield Photos(list(paths[start : start + rows]), np.stack(pixels), list(problems))


def model_inputs(photos: Photos, backbone: Backbone) -> np.ndarray:
    pixels = photos.pixels if len(backbone.mean) == 3 else photos.pixels.mean(axis=3, keepdims=True)
    values = (pixels - np.array(backbone.mean, np.float32)) / np.array(backbone.spread, np.float32)
    return values if backbone.channels_last else np.moveaxis(values, 3, 1)


class ImageSource(Source[Any]):
    """Its batches are `Photos`. Made-up faults come as batches of the model itself."""

    kind = "images"

    def __init__(self, inner: ModelSource, backbone: Backbone) -> None:
        self.inner, self.backbone, self.threads = inner, backbone, inner.threads

    @property
    def taps(self) -> Sequence[Tap]:
        return self.inner.taps

    @property
    def patch_taps(self) -> Sequence[Tap]:
        return self.inner.patch_taps

    @property
    def saved(self) -> Images:
        return Images(self.inner.plan, self.backbone)

    def batches(self, data: Any, action: str) -> Iterator[Photos]:
        paths = image_paths(data)
        return track(read_photos(paths, self.backbone), action, len(paths))

    def varied(self, batch: Photos) -> Photos:
        """A file that cannot be read teaches nothing, and must not count as a false alarm."""
        for path, problem in compress(zip(batch.paths, batch.problems, strict=True), batch.problems):
            note(f"Left out {path}: {problem}.")
        return batch[batch.readable]

    def pieces(self, batch: Any) -> Sequence[Any]:
        return [batch] * bool(len(batch))

    def for_model(self, batch: Photos | Batch) -> Batch:
        return (
            batch
            if isinstance(batch, Batch)
            else self.inner.batch_for(self.inner.model, model_inputs(batch, self.backbone))
        )

    def features(self, batch: Any) -> Features:
        features = self.inner.features(self.for_model(batch))
        if isinstance(batch, Photos):
            features.values[~batch.readable] = np.nan
        return features

    def identities(self, batch: Photos) -> np.ndarray:
        return self.inner.identities(self.for_model(batch))

    def faults(self, normal: Sequence[Photos], random: np.random.Generator) -> Iterator[Trial]:
        return self.inner.faults(list(map(self.for_model, normal)), random)

    def as_given(self, batch: Photos) -> np.ndarray:
        return np.moveaxis(batch.pixels[0], 2, 0) if batch.readable[0] else np.empty(0)

    def name_of(self, batch: Photos) -> str:
        return batch.cells["file"][0]

    def describe(self) -> tuple[str, list[str]]:
        return "Guard of images", self.saved.describe()
