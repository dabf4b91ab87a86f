"""A plan's hooks on a model, and the checks that make its ranges valid for a call."""

import torch
from torch import nn

from rangead.torch.frames import Wiring
from rangead.torch.plan import Plan, check_model, leading_weight, precision

_MODAL = (
    nn.modules.batchnorm._NormBase,
    nn.modules.dropout._DropoutNd,
    nn.RNNBase,
    nn.MultiheadAttention,
)


class Attachment:
    def __init__(self, model: nn.Module, plan: Plan, means: bool, masks: bool = True) -> None:
        self.model, self.weight = model, leading_weight(model)
        self.wiring = Wiring(model, plan, means, masks)
        self.closed = False
        self.precision = getattr(torch, plan.precision.removeprefix("torch."))
        self.modal = (model, *(module for module in model.modules() if isinstance(module, _MODAL)))

    def ready(self) -> nn.Module:
        """The model, if it still runs as it did at fit."""
        if self.closed:
            raise RuntimeError("This monitor is closed. Fit or load another one.")
        for module in self.modal:
            if module.training:
                check_model(self.model)
        if precision(self.weight) is not self.precision:
            raise ValueError(
                f"The monitor was fitted in {self.precision} and the model now runs in {precision(self.weight)}, "
                "which would change the false-alarm rate. Fit in the precision (and autocast) that you serve in."
            )
        return self.model

    def close(self) -> None:
        self.wiring.hooks.remove()
        self.closed = True
