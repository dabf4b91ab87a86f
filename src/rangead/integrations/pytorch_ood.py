"""rangead as a pytorch-ood detector."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, Unpack

from rangead.api import FitOptions, fit
from rangead.support.extras import require

require("pytorch-ood", "torch", "pytorch_ood")
import torch  # noqa: E402
from pytorch_ood.api import Detector, RequiresFittingException  # noqa: E402
from torch import Tensor, nn  # noqa: E402


class RangeADDetector(Detector):
    """pytorch-ood's conventions: higher scores are more anomalous, and a negative label marks an outlier.

    `options` are those of `rangead.fit`.
    """

    requires_fit = True

    def __init__(self, model: nn.Module, **options: Unpack[FitOptions]) -> None:
        self.model, self.options = model, options
        self.monitor: Any = None

    def fit(self, data_loader: Iterable[Any]) -> Self:
        self.monitor = fit(self.model, _known(data_loader), **self.options)
        return self

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        if self.monitor is None:
            raise RequiresFittingException
        return self.monitor(x.to(self.device or x.device))[1].score


def _known(batches: Iterable[Any]) -> Iterator[Tensor]:
    return (inputs[labels >= 0] for inputs, labels in batches)
