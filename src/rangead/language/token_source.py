"""Reading a causal language model's activations token by token."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rangead.detector import Features
from rangead.fitting import Settings
from rangead.language.prompts import SPANS
from rangead.methods import Method
from rangead.models.batch import Batch
from rangead.models.plan import Mask, ModelTap, Plan, default_taps
from rangead.torch.discovery import discover
from rangead.torch.frames import Wiring, channels_last
from rangead.torch.hooks import Frame, argument_at, dense
from rangead.torch.model import is_cache, to_numpy, trial
from rangead.torch.source import TorchSource

# Early layers know little but the token itself, and late ones are busy with the next.
DEPTHS = (0.35, 0.55, 0.75)
# Hugging Face's convention, for a model that the experiments show no mask of.
ATTENTION_MASK = Mask("", ("attention_mask",), "equals")


class _AllSeen(Exception):
    """Ends a pass whose output nobody wants."""


class TokenFrame(Frame):
    """Collects over one forward pass, or over all those of a `generate()`."""

    def __init__(self, wiring: Wiring, rows: int, ends_early: bool = False) -> None:
        self.wiring, self.rows, self.ends_early = wiring, rows, ends_early
        self.parts: list[list[Tensor]] = [[] for _ in wiring.taps]
        self.lengths = [0] * len(wiring.taps)

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        for index, tap in self.wiring.routes[slot]:
            value = args[0] if tap.at_input else dense(output)[0]
            if (tap.batch_axis, tap.channel_axis, value.shape[2:]) != (0, 2, (tap.width,)):
                value = channels_last(tap, value, self.rows)
            # With no cache, the whole text was read again.
            if value.shape[1] == self.lengths[index] + 1 > 1:
                self.parts[index], self.lengths[index] = [], 0
            self.parts[index].append(value.clone())
            self.lengths[index] += value.shape[1]
        if self.ends_early and all(self.parts):
            raise _AllSeen

    def newest(self) -> np.ndarray:
        """A row for the last token that each sequence has read."""
        return to_numpy(torch.cat([parts[-1][:, -1] for parts in self.parts], dim=1).float())

    def features(self, kept: np.ndarray, output: Any, unread: int = 0) -> Features:
        """A row for each true entry of `kept[sequence, token]`. The model never got its last `unread`."""
        read = kept.shape[1] - unread
        # To spare a GPU a wait, generate() may find out one pass late that it should have stopped.
        if set(self.lengths) not in ({read}, {read + unread}) or len(self.parts[0][0]) != len(kept):
            raise RuntimeError(
                f"The watched layers read {sorted(set(self.lengths))} tokens of {read}, so scores cannot "
                "be matched to tokens. Compiled, speculative and guided decoding are not supported."
            )
        values = torch.cat([torch.cat(parts, dim=1) for parts in self.parts], dim=2)
        return Features(to_numpy(values[:, :read].float())[kept[:, :read]], kept, kept.sum(axis=1), output)


class TokenSource(TorchSource):
    kind, has_positions = "tokens", True

    def __init__(self, model: Any, plan: Plan) -> None:
        super().__init__(model, plan)
        self.has_columns, self.needed = False, None  # generate() adds arguments of its own

    @classmethod
    def discover(cls, model: Any, batch: Batch, layers: Any, settings: Settings) -> tuple[Plan, bool]:
        # The head is as wide as the vocabulary, and generate() runs it on the last token only.
        head = getattr(model, "get_output_embeddings", lambda: None)()
        if settings.localize:
            raise ValueError("fit_tokens scores each token already, so it takes no localize=.")
        _check_inputs(batch.arguments)
        plan, inputs_vary = discover(model, batch, layers, settings, _token_taps, without=head)
        if not all(tap.pooled and tap.calls == 1 for tap in plan.taps):
            raise ValueError("Token scores need layers that run once and see every token. Name such layers in layers=.")
        given = (mask for mask in plan.masks if not mask.module and mask.path != ("input_ids",))
        mask = next(given, ATTENTION_MASK)
        taps = tuple(replace(tap, pooled=False, averaged=False, mask=mask) for tap in plan.taps)
        plan = replace(plan, taps=taps)
        with closing(cls(model, plan)) as source:
            source.check_causal(batch[:1])
        return plan, inputs_vary

    def prepared(self, batch: Batch) -> tuple[dict[str, Any], np.ndarray]:
        """The arguments, with positions that start at the first real token; and the tokens that get a score."""
        inputs, (mask,) = dict(batch.arguments), self.plan.masks
        _check_inputs(inputs)
        ids, given, spans = inputs["input_ids"], argument_at(inputs, mask.path), inputs.pop(SPANS, None)
        kept = np.ones(ids.shape, bool)
        if given is not None:
            steps = torch.arange(ids.shape[1], device=given.device)
            real = mask.real(torch, given.reshape(len(ids), -1), lambda: steps)
            kept = to_numpy(real)
            if "position_ids" in self.feeder.names and inputs.get("position_ids") is None:
                # As generate() does. Without left padding these are the model's default positions.
                inputs["position_ids"] = (steps - (real.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)).clamp(min=0)
        return inputs, kept if spans is None else kept & (kept.cumsum(axis=1) > to_numpy(spans)[:, :1])

    def run(self, batch: Batch, forward: Any, ends_early: bool = False) -> Features:
        inputs, kept = self.prepared(batch)
        self.ready((), inputs)
        frame, output = TokenFrame(self.wiring, len(batch), ends_early), None
        with suppress(_AllSeen):
            output = self.wiring.hooks.run(frame, forward, (), inputs)
        return frame.features(kept, output)

    def features(self, batch: Batch) -> Features:
        with trial():
            return self.run(batch, self.model, ends_early=True)

    def check_causal(self, batch: Batch) -> None:
        inputs, kept = self.prepared(batch)
        ids = inputs["input_ids"][:, kept[0]][:, :8].repeat(1, 2)
        whole, start = (self.features(Batch({"input_ids": part})).values[0] for part in (ids, ids[:, :1]))
        if np.abs(whole - start).max() > (1e-3 if self.precision.itemsize > 2 else 0.05) * np.abs(whole).max():
            raise ValueError("This model is not causal: its tokens see later ones. Guard it with rangead.fit.")


def _check_inputs(inputs: dict[str, Any]) -> None:
    if not isinstance(inputs.get("input_ids"), Tensor) or inputs["input_ids"].ndim != 2:
        raise ValueError(
            "Token scores need input_ids of shape [sequence, token]. For text, pass tokenizer= to fit_tokens."
        )
    held = (name for name, value in inputs.items() if not isinstance(value, bool | int | str | dict | None))
    held = (name for name in held if is_cache(inputs[name], filled=True) or not is_cache(inputs[name]))
    if any(re.search("cache(?!_(position|config))|^past|^mems$", name) for name in held):
        raise ValueError("Tokens in a cache of your own were not seen. Pass the whole text, or use monitor.generate.")


def _token_taps(taps: Sequence[ModelTap], method: Method) -> list[ModelTap]:
    """The widest layers are the feed-forward ones: their neurons, or the residual stream that they read."""
    inputs = [tap for tap in taps if tap.at_input]
    if len(inputs) < 2:
        chosen = default_taps(taps, method)
        return [tap for tap in chosen if tap.channels == max(other.channels for other in chosen)]
    widest = max(tap.channels for tap in inputs[1:])
    streams = [tap for tap, following in pairwise(inputs) if following.channels == widest]
    chosen = [streams[round(depth * (len(streams) - 1))] for depth in DEPTHS]
    return [replace(tap, role="residual") for tap in dict.fromkeys(chosen)]
