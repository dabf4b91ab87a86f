"""A guard whose inputs are image files."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from rangead.detector import PositionReport, Report
from rangead.explanations import Reason
from rangead.fitting import Fitted, Settings, fit_source, known_rows
from rangead.format import archive
from rangead.guard import Guard
from rangead.images.backbones import DEFAULT_MODEL, located, open_backbone, prepared
from rangead.images.marks import boxes, write_marks
from rangead.images.reading import Unreadable, image_paths, upright_size
from rangead.images.source import ImageSource, Photos, model_inputs, read_photos
from rangead.support.atomic import PathLike
from rangead.support.notes import note

FEWEST_IMAGES, SAMPLED = 5, 50  # so many files show the usual shape of an image


class ImageGuard(Guard[np.ndarray]):
    """What `rangead.fit_images` returns. Its data is a folder, an image file, or a list of either."""

    source: ImageSource

    def __init__(self, fitted: Fitted) -> None:
        self._adopt(fitted)

    @classmethod
    def fit(
        cls,
        images: Any,
        model: PathLike | None = None,
        size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        layers: Any = None,
        calibration: Any = None,
        anomalies: Any = None,
        localize: bool = True,
        **options: Any,
    ) -> Self:
        """As `rangead.fit_images`."""
        settings, paths, shapes = replace(Settings.of(options), localize=localize), image_paths(images), {}
        for at in np.random.default_rng(0).permutation(len(paths)):
            with suppress(Unreadable):
                shapes[paths[at]] = np.divide(*upright_size(paths[at]))
            if len(shapes) == SAMPLED:
                break
        if len(shapes) < FEWEST_IMAGES:
            raise ValueError(f"A fit needs at least {FEWEST_IMAGES} images that can be read; got {len(shapes)}.")
        source_type, network = open_backbone(backbone := located(os.fspath(model or DEFAULT_MODEL)))
        backbone = prepared(backbone, network, float(np.median(list(shapes.values()))), size)
        backbone = replace(backbone, mean=tuple(mean or backbone.mean), spread=tuple(std or backbone.spread))
        first = np.vstack([model_inputs(part, backbone) for part in read_photos(list(shapes)[:3], backbone)])
        plan, inputs_vary = source_type.discover(network, source_type.batch_for(network, first), layers, settings)
        source = ImageSource(source_type(network, plan), backbone)
        known = known_rows(source, anomalies, settings)
        return cls(fit_source(source, paths, settings, calibration, known, inputs_vary=inputs_vary))

    @classmethod
    def load(cls, path: PathLike, model: PathLike | None = None) -> Self:
        """As `rangead.load`. `model` says where the model is now, if it has moved."""
        saved, *rest = archive.read(path, ImageSource.kind)
        backbone = saved.backbone if model is None else replace(saved.backbone, name=located(os.fspath(model)).name)
        source_type, network = open_backbone(backbone)
        source_type.check_saved(network, saved.plan, path)
        return cls(Fitted(ImageSource(source_type(network, saved.plan), backbone), *rest))

    def scored(self, images: Any, masks: PathLike | None = None) -> Iterator[tuple[pl.DataFrame, Report[np.ndarray]]]:
        """Frames with each image's file, verdict, reasons and boxes. `masks` is a folder for the flagged ones' maps."""
        source, roots = self.source, [images] if isinstance(images, str | os.PathLike) else list(images)
        if masks and not self.detector.localizer:
            raise ValueError("This guard was fitted without maps, so it cannot write masks.")
        folders = [path if path.is_dir() else path.parent for path in (Path(os.path.abspath(root)) for root in roots)]  # noqa: PTH100
        for batch in source.batches(roots, "Scoring"):
            report = self.detector.judge(source.features(batch), source.threads)
            words: list[Any] = [f"cannot be read: {problem}" if problem else None for problem in batch.problems]
            regions: list[Any] = [None] * len(batch)
            for row in np.flatnonzero(report.is_anomaly & batch.readable):
                path, found = batch.paths[row], []
                if isinstance(report, PositionReport):
                    found = boxes(report.position_is_anomaly[row], upright_size(path))
                    if masks:
                        stem = Path(masks, os.path.relpath(path, os.path.commonpath(folders)))
                        write_marks(path, report.position_score[row], self.position_threshold, stem)
                regions[row] = json.dumps(found)
                words[row] = f"{len(found)} unusual region{'s' * (len(found) > 1)}" if found else "unusual as a whole"
            verdict = dict(score=report.score, p_value=report.p_value, is_anomaly=report.is_anomaly)
            texts = dict(reasons=pl.Series(words, dtype=pl.String), boxes=pl.Series(regions, dtype=pl.String))
            yield batch.cells.hstack(pl.DataFrame(verdict | texts)), report

    def reasons(self, batch: Photos) -> list[list[Reason]]:
        pairs = zip(batch.paths, batch.problems, strict=True)
        return [[Reason("file", path.name, f"cannot be read: {problem}")] * bool(problem) for path, problem in pairs]

    def export_onnx(self, path: PathLike) -> None:
        """Write model and guard as one ONNX graph, which takes images that have been prepared as at fit."""
        backbone = self.source.backbone
        blank = Photos([], np.zeros((2, backbone.height, backbone.width, 3), np.float32), [])
        self.source.inner.export_onnx(self.detector, path, self.source.for_model(blank))
        note(f"The graph takes {backbone.preparation}.")

    def __repr__(self) -> str:
        return self.summary()
