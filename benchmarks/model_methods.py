"""rangead and its peers on a trained network, all fed by one forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_ood import detector as ood
from torch import Tensor, nn

from benchmarks.table_methods import pyod

INPUT_PEERS = ("IForest", "AutoEncoder", "DeepSVDD")


class Tail(nn.Module):
    """A classifier from its last feature map `[input, channel, y, x]` on."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.maps, self.head = nn.Identity(), head

    def forward(self, maps: Tensor) -> Tensor:
        return self.head(self.maps(maps).mean(dim=(2, 3)))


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


def in_one_pass(model: nn.Module, monitors: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    """Each monitor's scores. The monitors call one another, and only the last runs the model."""
    waiting, scores, forward = list(monitors.items()), {}, model.forward

    def next_monitor(*args: Any, **kwargs: Any) -> Any:
        if not waiting:
            return forward(*args, **kwargs)
        name, monitor = waiting.pop()
        output, report = monitor(*args, **kwargs)
        scores[name] = report.score
        return output

    model.forward = next_monitor
    try:
        with torch.no_grad():
            next_monitor(*args, **kwargs)
    finally:
        del model.forward
    return scores


def batched(score: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    return torch.cat([score(part).detach() for part in maps.split(128)])


def feature_peers(head: nn.Linear, maps: Tensor, classes: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """pytorch-ood's detectors, fitted on the normal rows' last feature maps."""
    tail, features = Tail(head).eval(), maps.mean(dim=(2, 3))
    on_features = {
        "KNN": ood.KNN(None),
        "ViM": ood.ViM(None, features.shape[1] // 2, head.weight.detach(), head.bias.detach()),
    }
    if classes.bincount().max() > 1:  # one row a class leaves no spread to estimate
        on_features["Mahalanobis"] = ood.Mahalanobis(None)
    vra = ood.VRA(nn.Identity(), tail).fit_feature_maps(maps, classes)
    coverage = ood.NACUE(tail, [tail.maps]).fit([part.clone().requires_grad_() for part in maps.split(128)])
    peers = {
        "MSP": lambda part: ood.MaxSoftmax(None).predict_logits(tail(part)),
        "energy": lambda part: ood.EnergyBased(None).predict_logits(tail(part)),
        "SCALE": ood.SCALE(nn.Identity(), tail).predict_feature_maps,
        "VRA": vra.predict_feature_maps,
        "NAC-UE": lambda part: coverage.predict(part.clone().requires_grad_()),
    }
    for name, detector in on_features.items():
        detector.fit_features(features, classes)
        peers[name] = lambda part, peer=detector: peer.predict_features(part.mean(dim=(2, 3)))
    return {name: partial(batched, peer) for name, peer in peers.items()}


def input_peers(inputs: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """The paper's three separate detectors, on the flattened inputs."""
    fitted = {name: pyod(name, inputs.flatten(1).numpy(), None, 0) for name in INPUT_PEERS}
    return {name: lambda rows, peer=peer: peer(rows.flatten(1).numpy()) for name, peer in fitted.items()}


class Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor) -> Tensor:
        return self.function(values)


def fit_gram(
    stages: Sequence[Callable[[Tensor], Tensor]], head: Callable[[Tensor], Tensor], classes: int, batches: Iterable[Any]
) -> Any:
    return ood.Gram(Call(head), [Call(stage) for stage in stages], classes).to("cpu").fit(list(batches))
