"""Following one `generate`, to know after each pass which tokens the model has read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Options of generate() under which a forward pass is not one step of the returned text.
UNSUPPORTED = dict(num_beams=1, assistant_model=None, prompt_lookup_num_tokens=None, penalty_alpha=0, guidance_scale=1)


class Generation:
    """`prompt` is `[sequence, token]`, and true for the tokens that get a score."""

    def __init__(self, model: Any, prompt: np.ndarray, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        for name, harmless in UNSUPPORTED.items():
            if self.option(name) not in (None, harmless):
                raise ValueError(
                    f"Token scores do not support {name}. Generate first, then score the result with monitor(...)."
                )
        self.prompt = prompt.repeat(self.option("num_return_sequences") or 1, axis=0)
        self.refused = np.zeros(len(self.prompt), bool)
        self.stops: list[tuple[int, Any]] = []  # verdicts that have not been read yet, since that waits for a GPU
        self.stopped_at = np.full((len(self.prompt), 1), np.inf)

    def option(self, name: str) -> Any:
        configs = (self.options.get("generation_config"), self.model.generation_config)
        found = (self.options.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in found if value is not None), None)

    def run(self, input_ids: Tensor, after_pass: Callable[[Tensor], None] | None) -> Any:
        """`after_pass` gets the texts so far, before the next token is chosen. It may set `refused`."""
        options = dict(self.options)
        criteria = list(options.pop("stopping_criteria", None) or ())
        if strings := self.option("stop_strings"):
            from transformers import StopStringCriteria

            criteria.append(StopStringCriteria(options["tokenizer"], strings))
        if after_pass:
            options["logits_processor"] = [*(options.get("logits_processor") or ()), _Step(self, after_pass)]
            criteria.append(lambda texts, *_, **__: torch.tensor(self.refused, device=texts.device))
        options |= (
            {"stopping_criteria": [_Recorded(criterion, self.stops) for criterion in criteria]} if criteria else {}
        )
        # The hooks keep each pass, so compiled steps would be compiled again for every token.
        options |= {"disable_compile": True} if self.option("cache_implementation") else {}
        try:
            return self.model.generate(input_ids, **options)
        except _AllRefused as refusal:
            return self._nothing_new(refusal.args[0])

    def scored(self, texts: Tensor, is_read: bool = False) -> np.ndarray:
        """The tokens that get a score. Unless the last one `is_read`, it is the end of every text."""
        ends, start = self.option("eos_token_id"), self.prompt.shape[1]
        last = np.isin(texts.cpu().numpy(), [] if ends is None else ends)
        while self.stops:
            length, stopped = self.stops.pop()
            lengths = np.where(torch.as_tensor(stopped).cpu().numpy().reshape(-1, 1), length, np.inf)
            self.stopped_at = np.minimum(self.stopped_at, lengths)
        last |= np.arange(1, 1 + last.shape[1]) == self.stopped_at
        # On its own a text's last token is never read, so it is not scored in a batch either.
        last[:, -1] |= not is_read
        return np.hstack([self.prompt, last[:, start:].cumsum(axis=1) == 0])

    def _nothing_new(self, texts: Tensor) -> Any:
        if (streamer := self.options.get("streamer")) is not None:
            streamer.end()
        if not self.option("return_dict_in_generate"):
            return texts
        from transformers.generation import GenerateDecoderOnlyOutput

        return GenerateDecoderOnlyOutput(sequences=texts)  # type: ignore[arg-type]


class _AllRefused(Exception):
    """Holds the prompts."""


class _Step:
    """A logits processor. Where other sequences go on, a refused one gets nothing but padding."""

    def __init__(self, generation: Generation, after_pass: Callable[[Tensor], None]) -> None:
        self.generation, self.after_pass = generation, after_pass
        fillers = (generation.option(name) for name in ("pad_token_id", "eos_token_id"))
        self.filler = int(np.ravel(next((token for token in fillers if token is not None), 0))[0])

    def __call__(self, texts: Tensor, scores: Tensor) -> Tensor:
        self.after_pass(texts)
        if (refused := self.generation.refused).all():
            raise _AllRefused(texts)
        if refused.any():
            scores = scores.clone()
            scores[refused], scores[refused, self.filler] = -torch.inf, 0
        return scores


class _Recorded:
    """A stopping criterion that notes its verdicts, since the padding after a stop may look like tokens."""

    def __init__(self, criterion: Any, stops: list[tuple[int, Any]]) -> None:
        self.criterion, self.stops = criterion, stops

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.stops.append((input_ids.shape[1], self.criterion(input_ids, *args, **kwargs)))
        return self.stops[-1][1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.criterion, name)
