"""rangead and its peers on a trained network, all fed by one recorded forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
import torch
from pytorch_ood import detector as ood
from torch import Tensor, nn

from benchmarks.table_methods import pyod
from rangead.detector import Features, Layout, Tap
from rangead.source import Source
from rangead.torch.kernel_frames import PoolingFrame

Observed = dict[str, Tensor]
Peers = dict[str, Callable[[Observed], Any]]


class Recorded(Source[Features]):
    """Features from an earlier pass. They go through the fit loop of `rangead.fit`, for any seed."""

    taps: Sequence[Tap] = ()
    patch_taps: Sequence[Tap] = ()

    def __init__(self, taps: Sequence[Tap], patch_taps: Sequence[Tap] = ()) -> None:
        self.taps, self.patch_taps = taps, patch_taps

    def batches(self, data: Features, action: str) -> Iterator[Features]:
        return iter([data])

    def features(self, batch: Features) -> Features:
        return batch

    def identities(self, batch: Features) -> np.ndarray:
        return np.array([crc32(row) for row in batch.values])

    def describe(self) -> tuple[str, list[str]]:
        return "Recorded features", []


@contextmanager
def recording(modules: dict[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """The latest output of each module."""
    outputs: dict[str, Tensor] = {}
    handles = [
        module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
        for name, module in modules.items()
    ]
    yield outputs
    for handle in handles:
        handle.remove()


@torch.no_grad()
def in_one_pass(model: nn.Module, sources: dict[str, Any], batch: dict[str, Tensor]) -> Observed:
    """Each source's features, and the inputs' lengths."""
    frames = {name: PoolingFrame(source.wiring, len(next(iter(batch.values())))) for name, source in sources.items()}
    call: Any = model
    for frame in frames.values():
        call = partial(lambda frame, inner, **arguments: frame.run(inner, (), arguments), frame, call)
    call(**batch)
    found = {name: torch.from_numpy(frame.values) for name, frame in frames.items()}
    return found | {f"{name} lengths": frame.lengths() for name, frame in frames.items() if frame.extents}


class Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor) -> Tensor:
        return self.function(values)


def feature_peers(normal: Observed, classes: Tensor, head: nn.Linear | None) -> Peers:
    """pytorch-ood's detectors on the last hidden layer, or on an embedding if there is no `head`."""
    features = normal["last"]
    fitted = {f"cosine {k}-NN": ood.KNN(None, k) for k in (1, 5)} | {"Mahalanobis": ood.Mahalanobis(None)}
    fitted |= {f"{k}-NN": ood.KNN(None, k, normalize=False) for k in (1, 5) if head}
    if head:
        fitted["ViM"] = ood.ViM(None, features.shape[1] // 2, head.weight.detach(), head.bias.detach())
    scorers = {name: peer.fit_features(features, classes).predict_features for name, peer in fitted.items()}
    if head:
        tail = Call(lambda maps: head(maps.flatten(1)))
        vra = ood.VRA(nn.Identity(), tail).fit_feature_maps(features[:, :, None, None], classes)
        scorers |= {
            "MSP": lambda last: ood.MaxSoftmax(None).predict_logits(head(last).double()),
            "energy": lambda last: ood.EnergyBased(None).predict_logits(head(last)),
            "SCALE": lambda last: ood.SCALE(nn.Identity(), tail).predict_feature_maps(last[:, :, None, None]),
            "VRA": lambda last: vra.predict_feature_maps(last[:, :, None, None]),
        }
    return {name: lambda seen, score=score: _batched(score, seen["last"]) for name, score in scorers.items()}


def layer_peer(normal: Observed, classes: Tensor, taps: Sequence[Tap]) -> Peers:
    """On the hidden layers that the default watches. Its covariances need double precision."""
    layout = Layout(taps)
    spans = [b or a for a, b, tap in zip(layout.peaks, layout.means, taps, strict=True) if tap.role != "logits"]

    def layers(features: Tensor) -> list[Tensor]:
        return [features[:, span].double() for span in spans]

    torch.set_default_dtype(torch.float64)
    peer = ood.MultiMahalanobis([nn.Identity()] * len(spans)).fit_structured(layers(normal["rangead"]), classes)
    torch.set_default_dtype(torch.float32)
    return {"MultiMahalanobis": lambda seen: _batched(lambda f: peer.predict_structured(layers(f)), seen["rangead"])}


def input_peers(normal: Observed, names: Sequence[str]) -> Peers:
    """Separate detectors, on the flattened inputs."""
    fitted = {f"{name} on inputs": pyod(name, normal["inputs"].flatten(1).numpy(), None, 0) for name in names}
    return {name: lambda seen, peer=peer: peer(seen["inputs"].flatten(1).numpy()) for name, peer in fitted.items()}


def fit_gram(
    stages: Sequence[Callable[[Tensor], Tensor]], head: Callable[[Tensor], Tensor], classes: int, batches: Iterable[Any]
) -> Any:
    return ood.Gram(Call(head), [Call(stage) for stage in stages], classes).to("cpu").fit(list(batches))


@torch.no_grad()
def _batched(score: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return torch.cat([score(part) for part in rows.split(256)])
