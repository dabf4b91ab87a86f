"""A monitor as one ONNX graph: torch exports the model and its taps, and the guard is grafted on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rangead.detector import Detector
from rangead.models.batch import Batch
from rangead.models.plan import Mask
from rangead.onnx.graft import add_verdict, pooled_features, write_model
from rangead.onnx.symbols import Builder
from rangead.support.atomic import PathLike
from rangead.torch.frames import KeepingFrame
from rangead.torch.source import TorchSource

OPSET = 20  # the newest that ONNX Runtime's web build and torch's exporter both cover well


class _Exposed(nn.Module):
    """The model, on flat tensors, with each tap's value and mask as further outputs."""

    def __init__(self, source: TorchSource, example: Batch) -> None:
        super().__init__()
        self.model, self.wiring, self.example = source.model, source.wiring, example
        self.eval()

    def run(self, inputs: tuple[Tensor, ...]) -> tuple[dict[str, Tensor], list[Any]]:
        given, frame = iter(inputs), KeepingFrame(self.wiring, inputs[0].shape[0])
        output = frame.run(self.model, *self.example.map(lambda *_: next(given)).call)
        return _named_tensors(output), [frame.kept[index] for index in sorted(frame.kept)]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs, kept = self.run(inputs)
        return [*outputs.values(), *(part.clone() for pair in kept for part in pair if part is not None)]


def export_onnx(source: TorchSource, detector: Detector, path: PathLike, example: Any) -> None:
    if (batch := next(source.batches(example, "Exporting"), None)) is None:
        raise ValueError("The example has no rows.")
    batch = batch[[0, -1]]  # torch.export takes a size of 1 to be fixed
    source.ready(*batch.call)
    exposed, inputs = _Exposed(source, batch), tuple(batch.arrays().values())
    outputs, kept = exposed.run(inputs)
    taps, extra, masks = [], [], dict[int, Mask]()
    for index, (tap, (value, real)) in enumerate(zip(source.wiring.taps, kept, strict=True)):
        names = [f"rangead/tap{index}", *[f"rangead/mask{index}"] * (real is not None)]
        mask = None if real is None else masks.setdefault(id(real), Mask("", (names[1],), "equals"))
        folded = value.shape[tap.batch_axis] != len(batch)
        taps.append(replace(tap, place=names[0], rank=value.ndim, folded=folded, mask=mask))
        extra += names

    rows, free = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    # Sequences may have any length. Images keep the example's size.
    shapes = tuple({0: rows} | dict.fromkeys(range(1, x.ndim if x.ndim < 4 else 0), free) for x in inputs)
    named = {id(tensor): name for name, tensor in _named_tensors(batch.arguments).items()}
    input_names = {key: named[id(tensor)] for key, tensor in batch.arrays().items()}
    program = torch.onnx.export(
        exposed, inputs, input_names=list(input_names.values()), output_names=[*outputs, *extra],
        dynamic_shapes=(shapes,), opset_version=OPSET, dynamo=True, verbose=False,
    )  # fmt: skip
    assert program is not None
    model = program.model_proto
    graph = model.graph
    del graph.output[len(outputs) :]
    # These hold stack traces, with the paths of the machine that exported.
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        part.ClearField("metadata_props")
    xp, mask_inputs = Builder(model), [input_names.get(mask.path) for mask in source.plan.masks]
    pooling, patches = len(source.taps), source.plan.patches
    if patches:
        placed = zip(patches.taps, taps[pooling:], strict=True)
        patches = replace(patches, taps=tuple(replace(item, tap=tap) for item, tap in placed))
    add_verdict(xp, detector, *pooled_features(xp, taps[:pooling], mask_inputs), patches)
    write_model(model, path)


def _named_tensors(output: Any) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for key, value in output.items() if isinstance(output, Mapping) else [("output", output)]:
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
        named |= {f"{key}_{index}" if len(tensors) > 1 else key: leaf for index, leaf in enumerate(tensors)}
    return named
