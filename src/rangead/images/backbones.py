"""Opening a pretrained image model by its name, and settling how images are prepared for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rangead.models.guard import ModelSource
from rangead.models.saved import Backbone
from rangead.support.extras import require

DEFAULT_MODEL = "resnet18.a1_in1k"
SIDE, STEP = 224, 32  # a convolutional net gets about SIDE² pixels, with sides that its stages can halve evenly
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Opened = tuple[type[ModelSource], Any]


def open_backbone(backbone: Backbone) -> Opened:
    """The kind of source for it, and the model. No library is allowed to run code that comes with a model."""
    if backbone.library == "onnx":
        require("onnx", "onnx", "onnxruntime")
        from rangead.onnx.monitor import OnnxSource

        return OnnxSource, OnnxSource.open(backbone.name)
    require("images", "torch", backbone.library)
    import torch

    from rangead.torch.source import TorchSource

    try:
        if backbone.library == "timm":
            import timm

            model = timm.create_model(backbone.name, pretrained=True).to(memory_format=torch.channels_last)
        else:
            from transformers import AutoModel

            # Layers that a checkpoint lacks are drawn at random, and must be the same each time.
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                model = AutoModel.from_pretrained(backbone.name, trust_remote_code=False, dtype=torch.float32)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"Cannot open the model {backbone.name!r}: {str(error).splitlines()[0]}") from error
    return TorchSource, getattr(model, "vision_model", model).eval()


def located(name: str) -> Backbone:
    """Which library opens it. A local one gets its whole path, so that the guard works from any folder."""
    library, path = "transformers", Path(name)
    if path.suffix.lower() == ".onnx":
        library = "onnx"
    elif not path.is_dir():
        require("images", "timm")
        import timm

        if timm.is_model(name.removeprefix("timm/")):
            return Backbone(name.removeprefix("timm/"), "timm", SIDE, SIDE, *IMAGENET)
    return Backbone(str(path.resolve()) if path.exists() else name, library, SIDE, SIDE, *IMAGENET)  # type: ignore[arg-type]


def prepared(backbone: Backbone, model: Any, aspect: float, side: int | None) -> Backbone:
    """With the model's own normalisation. Unless its size is fixed, images keep their usual `aspect`."""
    fixed: Sequence[int | None] = (None, None)
    if backbone.library == "timm":
        facts = model.pretrained_cfg
        backbone = replace(backbone, mean=tuple(facts["mean"]), spread=tuple(facts["std"]))
        fixed = facts["input_size"][1:] if facts.get("fixed_input_size") else fixed
    elif backbone.library == "transformers":
        from transformers import AutoImageProcessor

        if getattr(model, "main_input_name", None) != "pixel_values":
            raise ValueError(f"{backbone.name} is not a model for images.")
        processor = AutoImageProcessor.from_pretrained(backbone.name, trust_remote_code=False)
        backbone = replace(backbone, mean=tuple(processor.image_mean), spread=tuple(processor.image_std))
        # DINOv2 is made to take any size. Other models that state one hold to it.
        if (
            hasattr(model.config, "patch_size")
            and "dino" not in model.config.model_type
            and hasattr(model.config, "image_size")
        ):
            fixed = [model.config.image_size] * 2
    else:
        backbone, fixed = _as_graph_takes(backbone, model)
    if all(fixed):
        if side and [side, side] != list(fixed):
            raise ValueError(f"{backbone.name} takes {fixed[1]} × {fixed[0]} pixels only, so leave the size out.")
        return replace(backbone, height=fixed[0] or 0, width=fixed[1] or 0)
    step = max(getattr(getattr(model, "config", None), "patch_size", 0) or STEP, 14)
    width, height = (step * max(2, round((side or SIDE) * math.sqrt(ratio) / step)) for ratio in (aspect, 1 / aspect))
    return replace(backbone, width=width, height=height)


def _as_graph_takes(backbone: Backbone, model: Any) -> tuple[Backbone, Sequence[int | None]]:
    from rangead.onnx.runtime import Inputs

    inputs = Inputs(model)
    (name, shape), *others = inputs.shapes.items()
    last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
    if others or len(shape) != 4 or shape[3 if last else 1] not in (1, 3, None):
        raise ValueError(f"{backbone.name} must take one batch of grey or colour images; it takes {inputs.shapes}.")
    mean, spread = ((0.0,) * 3, (1 / 255,) * 3) if inputs.types[name].kind in "iu" else IMAGENET
    colours = shape[3 if last else 1] or 3
    backbone = replace(backbone, mean=mean[:colours], spread=spread[:colours], channels_last=last)
    return backbone, shape[1:3] if last else shape[2:]
