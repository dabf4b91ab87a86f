"""A monitor as one ONNX graph: torch exports the model and its taps, and the guard is grafted on."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rangead.core.batching import first_and_all
from rangead.core.files import PathLike
from rangead.onnx.graft import GraphTap, add_verdict, pooled_features, write_model
from rangead.onnx.symbols import Builder
from rangead.torch.batches import Batch, read_batches
from rangead.torch.frames import TapFrame, Wiring
from rangead.torch.plan import TorchTap

if TYPE_CHECKING:
    from rangead.torch.monitor import Monitor

OPSET = 20


class _KeepingFrame(TapFrame):
    def __init__(self, wiring: Wiring, rows: int) -> None:
        super().__init__(wiring, rows)
        self.kept: dict[int, tuple[Tensor, Tensor | None]] = {}

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        self.kept[index] = (value.clone(), mask)


class _Exposed(nn.Module):
    """The model, on flat tensors, with each tap's value and mask as further outputs."""

    def __init__(self, monitor: "Monitor", example: Batch) -> None:
        super().__init__()
        self.model, self.wiring, self.example = monitor.model, monitor.wiring, example
        self.eval()

    def run(
        self, inputs: tuple[Tensor, ...]
    ) -> tuple[dict[str, Tensor], list[tuple[Tensor, Tensor | None]]]:
        batch, frame = (
            self.example.with_tensors(inputs),
            _KeepingFrame(self.wiring, inputs[0].shape[0]),
        )
        output = frame.run(self.model, batch.args, batch.kwargs)
        return _named_tensors(output), [frame.kept[index] for index in sorted(frame.kept)]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs, kept = self.run(inputs)
        return [
            *outputs.values(),
            *(own.clone() for pair in kept for own in pair if own is not None),
        ]


def export_onnx(monitor: "Monitor", path: PathLike, example: Any) -> None:
    batch, _ = first_and_all(read_batches(monitor.model, example, "Exporting"), "example")
    # torch.export takes a size of 1 to be fixed.
    batch = batch[[0, -1]]
    exposed, inputs = _Exposed(monitor, batch), tuple(batch.tensors())
    outputs, kept = exposed.run(inputs)
    taps: list[GraphTap] = []
    extra: list[str] = []
    masks: dict[int, str | None] = {}
    for index, (tap, (value, mask)) in enumerate(zip(monitor.plan.taps, kept, strict=True)):
        names = (f"rangead/tap{index}", None if mask is None else f"rangead/mask{index}")
        folded = value.shape[tap.batch_axis] != len(batch)
        axes: dict[str, Any] = {
            "rank": value.ndim,
            "batch_axis": tap.batch_axis,
            "channel_axis": tap.channel_axis,
        }
        shared = None if mask is None else masks.setdefault(id(mask), names[1])
        taps.append(
            GraphTap(**asdict(tap.plain()), **axes, value=names[0], mask=shared, folded=folded)
        )
        extra += filter(None, names)

    rows, free = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    # Sequences may have any length. Images keep the example's size.
    shapes = tuple(
        {0: rows} | dict.fromkeys(range(1, own.ndim if own.ndim < 4 else 0), free) for own in inputs
    )
    program = torch.onnx.export(
        exposed, inputs, input_names=_input_names(monitor.model, batch), output_names=[*outputs, *extra],
        dynamic_shapes=(shapes,), opset_version=OPSET, dynamo=True, verbose=False,
    )  # fmt: skip
    assert program is not None
    model = program.model_proto
    del model.graph.output[len(outputs) :]
    # These hold stack traces, with the paths of the machine that exported.
    for part in (
        model.graph,
        *model.graph.node,
        *model.graph.value_info,
        *model.graph.input,
        *model.graph.output,
    ):
        part.ClearField("metadata_props")
    xp = Builder(model)
    add_verdict(xp, monitor.detector, pooled_features(xp, taps, monitor.detector.fused))
    write_model(model, path)


def _named_tensors(output: Any) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for key, value in output.items() if isinstance(output, Mapping) else [("output", output)]:
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
        named |= {
            f"{key}_{index}" if len(tensors) > 1 else key: own for index, own in enumerate(tensors)
        }
    return named


def _input_names(model: nn.Module, batch: Batch) -> list[str]:
    parameters = list(inspect.signature(model.forward).parameters)
    by_name = dict(zip(parameters, batch.args, strict=False)) | batch.kwargs
    names = {id(own): name for name, own in _named_tensors(by_name).items()}
    return [names.get(id(own), f"input_{index}") for index, own in enumerate(batch.tensors())]
