"""Far, near and broken images, on Swin-T and ResNet-18."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional as transforms

from benchmarks.harness import Run
from benchmarks.model_methods import Observed, fit_gram, recording
from benchmarks.model_suites import Subject, Suite
from benchmarks.results import Results, show_suites

MODELS = {"Swin-T": "swin_tiny_patch4_window7_224.ms_in1k", "ResNet-18": "resnet18.a1_in1k"}
FAR = ("ood_astronomy", "ood_illusions", "ood_textures", "ood_clipart")
SWIN_NEURONS = 12_904  # what the default watches


def normalised(images: Tensor) -> Tensor:
    return transforms.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


BROKEN: dict[str, Callable[[Tensor], Tensor]] = {
    "BGR": lambda images: normalised(images.flip(1)),
    "noise": lambda images: normalised((images + 0.12 * torch.randn_like(images)).clamp(0, 1)),
    "blur": lambda images: normalised(transforms.gaussian_blur(images, 19, 3.0)),
    "raw": lambda images: images,
}
SUITES = {
    "far": Suite("imagenet_sample", "imagenette_val", FAR, input_peers=("IForest", "AutoEncoder", "DeepSVDD")),
    "near": Suite("imagenette_train", "imagenette_val", ["imagenet_sample"]),
    "broken": Suite("imagenette_train", "imagenette_val", list(BROKEN)),
}


def paths(run: Run, name: str) -> list[Path]:
    folder = "imagenette_val" if name in BROKEN else name.removesuffix(" even")
    found = sorted((run.data / "vision" / folder).iterdir())[:: 5 if run.quick else 1]
    return found[::2] if name.endswith(" even") else found


def read(files: list[Path]) -> Tensor:
    images = (Image.open(path).convert("RGB") for path in files)
    sized = (
        image if image.size == (224, 224) else transforms.center_crop(transforms.resize(image, 256), 224)
        for image in images
    )
    return torch.stack([transforms.to_tensor(image) for image in sized])


def wordnet_ids(run: Run, name: str) -> list[str]:
    return [path.name.split("__")[0] for path in paths(run, name)]


def subject(run: Run, name: str) -> Subject:
    model, swin = timm.create_model(MODELS[name], pretrained=True).eval(), name == "Swin-T"
    head = model.get_classifier()
    stages = list(model.layers) if swin else [model.layer1, model.layer2, model.layer3, model.layer4]
    watched = {f"stage {index}": stage for index, stage in enumerate(stages)} | {
        "last": model.norm if swin else model.layer4
    }
    blocks = [block for stage in stages for block in stage.blocks] if swin else []
    watched |= {f"after {i}": block for i, block in enumerate(blocks)} | {
        f"in {i}": block.mlp.act for i, block in enumerate(blocks)
    }

    def channels_first(values: Tensor) -> Tensor:
        return values.permute(0, 3, 1, 2) if swin else values

    def batches(subset: str) -> Iterator[dict[str, Tensor]]:
        # Swin-T is slow, so it gets every fourth image in each broken form.
        files = paths(run, subset)[:: 4 if swin and subset in BROKEN else 1]
        torch.manual_seed(0)
        return ({"x": BROKEN.get(subset, normalised)(read(files[at : at + 4]))} for at in range(0, len(files), 4))

    def classes(subset: str) -> Tensor:
        ids = wordnet_ids(run, subset)
        return torch.tensor([sorted(set(ids)).index(each) for each in ids])

    every_class = timm.data.ImageNetInfo().label_names()
    known = [every_class.index(wordnet_id) for wordnet_id in sorted(set(wordnet_ids(run, "imagenette_train")))]

    known_head = nn.Linear(head.in_features, len(known))
    known_head.load_state_dict({part: values[known] for part, values in head.state_dict().items()})

    def known_logits(last_stage: Tensor) -> Tensor:
        last = channels_first(model.norm(last_stage.permute(0, 2, 3, 1))) if swin else last_stage
        return known_head(last.mean(dim=(2, 3)))

    @cache
    def gram() -> object:
        stem = model.patch_embed if swin else nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
        steps = [lambda x: channels_first(stages[0](stem(x)))]
        steps += [
            lambda x, stage=stage: channels_first(stage(x.permute(0, 2, 3, 1) if swin else x)) for stage in stages[1:]
        ]
        labelled = zip(
            (batch["x"] for batch in batches("imagenette_train")), classes("imagenette_train").split(4), strict=True
        )
        return fit_gram(steps, known_logits, len(known), labelled)

    def observe(subset: str, batch: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        with recording(watched) as outputs:
            found = forward()
        if subset not in FAR:
            features = [channels_first(outputs[f"stage {index}"]) for index in range(4)]
            with torch.no_grad():
                found["imagenette_train/Gram"] = gram().predict_structured(known_logits(features[-1]), features)
        for where in ("in", "after") if swin else ():
            peaks = [outputs[f"{where} {index}"].flatten(1, -2).amax(dim=1) for index in range(len(blocks))]
            found[where] = torch.cat(peaks, dim=1)
        last = channels_first(outputs["last"]).mean(dim=(2, 3))
        return found | {"last": last, "inputs": nn.functional.avg_pool2d(batch["x"], 7)}

    def select(suite: Suite, subset: str) -> Any:
        if suite == SUITES["near"] and subset in suite.anomalous:
            return ~np.isin(wordnet_ids(run, subset), wordnet_ids(run, suite.normal))
        return slice(None)

    heads = {"imagenette_train": known_head, "imagenet_sample": head}
    made = Subject(name, model, batches, classes, heads.get, observe, "imagenette_train", select=select)
    if swin:
        made.variants["rangead, a quarter of the neurons"] = {"max_neurons": SWIN_NEURONS // 4}
    return made


def main(run: Run) -> None:
    for name in list(MODELS)[::-1]:
        tested = subject(run, name)
        results = {f"{title} images, {name}": tested.judge(run, suite, Results()) for title, suite in SUITES.items()}
        show_suites(run, name, results)
