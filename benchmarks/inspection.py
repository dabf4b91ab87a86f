"""Defects on products, beside anomalib's PatchCore and PaDiM on the same ResNet-18 and the same pixels."""

import io
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import rangead
from benchmarks.harness import Run, show
from benchmarks.model_methods import Recorded
from benchmarks.results import Results, Row, mean_of, metrics, show_suites
from benchmarks.timing import duration, medians, once, over, twin
from rangead.detector import Features
from rangead.fitting import Settings, fit_source
from rangead.images.backbones import IMAGENET
from rangead.images.reading import read_pixels

MODEL, SIDE, TESTED, BATCH = "resnet18.a1_in1k", 224, 200, 4
# PatchCore's fit grows with the square of the images: on one core it takes about 10 minutes for 100.
TRAINING, FEW, TIMED, BANKED = 100, 10, 50, 200


@dataclass
class Product:
    folder: Path
    training: int
    tested: int = TESTED

    def files(self, pattern: str, most: int) -> list[Path]:
        found = sorted(self.folder.glob(pattern))
        return [found[at] for at in np.random.default_rng(0).permutation(len(found))[:most]]

    @cached_property
    def sets(self) -> tuple[list[Path], list[Path]]:
        return self.files("train/good/*", self.training), self.files("test/*/*", self.tested)

    @cached_property
    def tensors(self) -> list[Tensor]:
        mean, spread = np.float32(IMAGENET)
        arrays = (
            (np.stack([read_pixels(path, (SIDE, SIDE)) for path in paths]) - mean) / spread for paths in self.sets
        )
        return [torch.from_numpy(array).permute(0, 3, 1, 2).contiguous() for array in arrays]

    def measured(self, scores: Any, maps: Any, cut: float | None = None) -> Row:
        """Every second row and column of a map is enough for its AUROC."""
        tests, scores = self.sets[1], np.asarray(scores)
        odd = np.array([path.parent.name != "good" for path in tests])
        found = metrics(scores[~odd], scores[odd], cut)
        if maps is not None and (self.folder / "ground_truth").exists():
            masks = np.stack([self._mask(path, maps.shape[:0:-1]) for path in tests])
            found["pixels"] = roc_auc_score(masks[:, ::2, ::2].ravel(), np.asarray(maps)[:, ::2, ::2].ravel())
        return found

    def _mask(self, path: Path, size: tuple[int, ...]) -> np.ndarray:
        if path.parent.name == "good":
            return np.zeros(size[::-1], bool)
        mask = Image.open(self.folder / "ground_truth" / path.parent.name / f"{path.stem}_mask.png")
        return np.asarray(mask.convert("L").resize(size, Image.Resampling.NEAREST)) > 0


def replayed(run: Run, product: Product, guard: rangead.Guard, training: Any, tests: Any) -> list[Row]:
    """The model runs once, and its features go through the fit loop for each seed."""
    seen, fresh = (Features.join(list(guard.features(data, ""))) for data in (training, tests))
    rows = []
    for seed in run.seeds:
        detector = fit_source(Recorded(guard.source.taps, guard.source.patch_taps), seen, Settings(seed=seed)).detector
        report = detector.judge(fresh)
        rows.append(product.measured(report.score, getattr(report, "position_score", None), detector.threshold.cut))
    return rows


def on_resnet(run: Run, product: Product, localize: bool) -> list[Row]:
    model = timm.create_model(MODEL, pretrained=True).eval()
    return replayed(run, product, rangead.fit(model, product.tensors[0][:5], localize=localize), *product.tensors)


def from_files(run: Run, product: Product) -> list[Row]:
    return replayed(run, product, rangead.fit_images(product.sets[0][:5]), *product.sets)


@torch.no_grad()
def fitted_peer(name: str, training: Tensor, at_random: bool = False) -> nn.Module:
    """With anomalib's own defaults. A bank that is drawn `at_random` has the same size and speed."""
    from anomalib.models.image.padim.torch_model import PadimModel
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    torch.manual_seed(0)
    model = PatchcoreModel(["layer2", "layer3"], MODEL) if name == "PatchCore" else PadimModel(MODEL, n_features=100)
    for batch in training.split(BATCH):
        model.train()(batch)
    if name == "PaDiM":
        model.fit()
    elif at_random:
        model.memory_bank = torch.vstack(model.embedding_store)[::10].clone()
    else:
        model.subsample_embedding(0.1)
    return model.eval()


@torch.no_grad()
def of_peer(name: str, product: Product) -> list[Row]:
    found = list(map(fitted_peer(name, product.tensors[0]), product.tensors[1].split(BATCH)))
    scores, maps = (torch.cat([getattr(each, part) for each in found]) for part in ("pred_score", "anomaly_map"))
    return [product.measured(scores.flatten(), maps[:, 0])]


@torch.no_grad()
def speed(run: Run) -> list[list[Any]]:
    training, tests = Product(run.data / "inspection" / "mvtec_bottle", FEW if run.quick else BANKED).tensors
    model, peers = timm.create_model(MODEL, pretrained=True).eval(), ("PatchCore", "PaDiM")
    guards = [rangead.fit(twin(model), training, localize=True), *(fitted_peer(name, training, True) for name in peers)]
    fits = [partial(rangead.fit, twin(model), localize=True), *(partial(fitted_peer, name) for name in peers)]
    rows = []
    for part in (training[:TIMED], training[:TRAINING]):
        ours, *others = (once(fit, part)[0] for fit in fits)
        rows.append([f"the fit, {len(part)} images", None, duration(ours), *(f"{t / ours:.1f}×" for t in others)])
    with TemporaryDirectory() as folder:
        guards[0].save(path := Path(folder) / "guard")
        sizes = [path.stat().st_size]
    for peer in guards[1:]:
        torch.save({k: v for k, v in peer.state_dict().items() if "feature_extractor" not in k}, file := io.BytesIO())
        sizes.append(file.tell())
    rows.append(
        ["the file, without the model", None, f"{sizes[0] / 1e6:.1f} MB", *(f"{s / sizes[0]:.1f}×" for s in sizes[1:])]
    )
    for batch in (tests[:1], tests[:16]):
        plain, ours, *others = medians(
            *(partial(call, batch) for call in (model, *guards)), seconds=2 if run.quick else 25
        )
        rows.append(
            [f"a batch of {len(batch)}", duration(plain), over(ours, plain), *(f"{t / ours:.1f}×" for t in others)]
        )
    return rows


def main(run: Run) -> None:
    suites, pixels = {"inspection": Results(), f"inspection, {FEW} images": Results()}, []
    for half, folder in list(run.halved(sorted((run.data / "inspection").iterdir())))[: 1 if run.quick else None]:
        for (title, results), count in zip(suites.items(), (20 if run.quick else TRAINING, FEW), strict=True):
            product = Product(folder, count, 30 if run.quick else TESTED)
            methods = {
                "rangead": (run, partial(on_resnet, run, product, True)),
                "rangead, pooled only": (run, partial(on_resnet, run, product, False)),
                "rangead, from files": (run, partial(from_files, run, product)),
            } | {name: (run.of_peers, partial(of_peer, name, product)) for name in ("PatchCore", "PaDiM")}
            found = {
                name: at.cached((title, folder.name, name), measure) or () for name, (at, measure) in methods.items()
            }
            for name, rows in found.items():
                results.add(half, folder.name, name, rows)
            means = (mean_of(rows) or {} for rows in found.values())
            cells = [
                " / ".join(f"{mean[key]:.3f}" for key in ("recall", "auroc", "pixels") if key in mean) for mean in means
            ]
            pixels.append([folder.name, half, len(product.sets[0]), *cells])
    show_suites(run, "Inspection", suites)
    show("Caught at 1% / image AUROC / pixel AUROC", ["", "half", "training images", *methods], pixels)
