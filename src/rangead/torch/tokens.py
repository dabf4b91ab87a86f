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
        frame = TokenFrame(source.wiring, len(prompt))
        output = source.wiring.hooks.run(frame, model.generate, (input_ids,), options | {"attention_mask": mask})
        new = getattr(output, "sequences", output)[:, prompt.shape[1] :].cpu().numpy()
        ends = option("eos_token_id")
        ended = np.isin(new, [] if ends is None else ends)
        kept = np.hstack([prompt, ended.cumsum(axis=1) - ended == 0])
        kept[:, -1] = False
        return self._verdict(frame.features(kept, output, unread=1))

    def _as_arrays(self, report: Report[Any]) -> Report[Tensor]:
        return report.map(torch.from_numpy)
