"""Reading a causal language model's activations token by token."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rangead.torch.batches import Batch
from rangead.torch.frames import Wiring, channels_last
from rangead.torch.hooks import Frame, dense


class TokenFrame(Frame):
    """Collects over one forward pass, or over all those of a `generate()`."""

    def __init__(self, wiring: Wiring, rows: int) -> None:
        super().__init__(rows)
        self.wiring = wiring
        self.parts: list[list[Tensor]] = [[] for _ in wiring.taps]
        self.lengths = [0] * len(wiring.taps)

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        for index, tap in self.wiring.routes[slot]:
            value = args[0] if tap.at_input else dense(output)[0]
            if (tap.batch_axis, tap.channel_axis, value.shape[2:]) == (0, 2, (tap.width,)):
                part = value.clone()
            else:
                part = channels_last(tap, value, self.rows).clone()
            # With no cache, the whole text was read again.
            if part.shape[1] == self.lengths[index] + 1 > 1:
                self.parts[index], self.lengths[index] = [], 0
            self.parts[index].append(part)
            self.lengths[index] += part.shape[1]

    def features(self, kept: np.ndarray) -> np.ndarray:
        """A row for each true entry of `kept[sequence, token]`."""
        if set(self.lengths) != {kept.shape[1]} or len(self.parts[0][0]) != len(kept):
            raise RuntimeError(
                f"The watched layers read {sorted(set(self.lengths))} tokens of {kept.shape[1]}, so scores cannot "
                "be matched to tokens. Compiled, speculative and guided decoding are not supported."
            )
        values = torch.cat([torch.cat(own, dim=1) for own in self.parts], dim=2)
        return values.detach().float().cpu().numpy()[kept]


def by_keyword(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The batch with its ids and mask by name, and positions that start at the first real token."""
    parameters = inspect.signature(model.forward).parameters
    inputs = dict(zip(parameters, batch.args, strict=False)) | batch.kwargs
    if not isinstance(inputs.get("input_ids"), Tensor) or inputs["input_ids"].ndim != 2:
        raise ValueError("Token scores need input_ids of shape [sequence, token].")
    if inputs.get("past_key_values") is not None:
        raise ValueError(
            "Tokens in a cache of your own were not seen. Pass the whole text, or use monitor.generate."
        )
    mask = inputs.get("attention_mask")
    if mask is not None and "position_ids" in parameters and inputs.get("position_ids") is None:
        # As generate() does. Without left padding these are the model's default positions.
        padding = (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
        inputs["position_ids"] = (torch.arange(mask.shape[1], device=mask.device) - padding).clamp(
            min=0
        )
    return inputs


def real_tokens(inputs: dict[str, Any]) -> np.ndarray:
    mask = inputs.get("attention_mask")
    return np.ones(inputs["input_ids"].shape, bool) if mask is None else mask.cpu().numpy() != 0


def read_tokens(
    model: nn.Module, wiring: Wiring, batch: Batch
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The model's output, the real tokens' features, and where those tokens are."""
    inputs = by_keyword(model, batch)
    frame, kept = TokenFrame(wiring, len(batch)), real_tokens(inputs)
    output = wiring.hooks.run(frame, model, (), inputs)
    return output, frame.features(kept), kept
