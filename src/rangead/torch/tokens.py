"""A guard for a causal language model: a score for each token, and one for the sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rangead.detector import Report, TokenReport
from rangead.models.batch import Batch
from rangead.models.guard import ModelGuard
from rangead.torch.token_source import TokenFrame, TokenSource

# Options of generate() under which a forward pass is not one step of the returned text.
UNSUPPORTED = dict(num_beams=1, assistant_model=None, prompt_lookup_num_tokens=None, penalty_alpha=0, guidance_scale=1)


class _Recorded:
    """A stopping criterion that notes its verdicts, since the padding after a stop may look like tokens."""

    def __init__(self, criterion: Any, stops: list[tuple[int, Any]]) -> None:
        self.criterion, self.stops = criterion, stops

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.stops.append((input_ids.shape[1], self.criterion(input_ids, *args, **kwargs)))
        return self.stops[-1][1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.criterion, name)


class TokenMonitor(ModelGuard[Tensor]):
    """What `rangead.fit_tokens` returns. Call it as you would the model, or call its `generate`."""

    source_type = TokenSource
    source: TokenSource

    @property
    def model(self) -> nn.Module:
        return self.source.model

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, TokenReport[Tensor]]:
        return self._verdict(self.source.run(self.source.batch_of(args, kwargs)))

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Any, TokenReport[Tensor]]:
        """`model.generate`, and a report on the prompts together with what was generated."""
        source = self.source
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        _, prompt = source.prepared(Batch({"input_ids": input_ids, "attention_mask": mask} | options))
        model: Any = source.ready((), {})

        def option(name: str) -> Any:
            configs = (options.get("generation_config"), model.generation_config)
            found = (options.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in found if value is not None), None)

        for name, harmless in UNSUPPORTED.items():
            if option(name) not in (None, harmless):
                raise ValueError(
                    f"Token scores do not support {name}. Generate first, then score the result with monitor(...)."
                )
        prompt = prompt.repeat(option("num_return_sequences") or 1, axis=0)
        criteria = list(options.pop("stopping_criteria", None) or ())
        if strings := option("stop_strings"):
            from transformers import StopStringCriteria

            criteria.append(StopStringCriteria(options["tokenizer"], strings))
        stops: list[tuple[int, Any]] = []
        options |= {"stopping_criteria": [_Recorded(criterion, stops) for criterion in criteria]} if criteria else {}
        # The hooks keep each pass, so compiled steps would be compiled again for every token.
        options |= {"disable_compile": True} if option("cache_implementation") else {}
        frame = TokenFrame(source.wiring, len(prompt))
        output = source.wiring.hooks.run(frame, model.generate, (input_ids,), options | {"attention_mask": mask})
        texts, ends = getattr(output, "sequences", output).cpu().numpy(), option("eos_token_id")
        last = np.isin(texts, [] if ends is None else ends)
        for length, stopped in stops:
            last[:, length - 1 : length] |= torch.as_tensor(stopped).cpu().numpy().reshape(-1, 1)
        # On its own a text's last token is never read, so it is not scored in a batch either.
        last[:, -1] = True
        kept = np.hstack([prompt, last[:, prompt.shape[1] :].cumsum(axis=1) == 0])
        return self._verdict(frame.features(kept, output, unread=1))

    def _as_arrays(self, report: Report[Any]) -> Report[Tensor]:
        return report.map(torch.from_numpy)
