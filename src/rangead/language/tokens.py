"""A guard for a causal language model: a score for each token, and one for the sequence."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rangead.detector import Detector, Features, TokenReport
from rangead.language.generation import Generation
from rangead.language.prompts import SPANS
from rangead.language.token_source import TokenFrame, TokenSource
from rangead.models.batch import Batch
from rangead.torch.guard import TorchGuard


class TokenMonitor(TorchGuard):
    """What `rangead.fit_tokens` returns. Call it as you would the model, or call its `generate`."""

    source_type: ClassVar[Any] = TokenSource
    source: TokenSource

    @property
    def model(self) -> nn.Module:
        return self.source.model

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, TokenReport[Tensor]]:
        return self._told(self._looked_at(self.model, args, kwargs))

    def generate(
        self,
        input_ids: Any,
        attention_mask: Tensor | None = None,
        *,
        refuse: bool = False,
        on_verdict: Callable[[TokenReport[Tensor]], Any] | None = None,
        on_token: Callable[[Tensor, Tensor, Tensor], Any] | None = None,
        **options: Any,
    ) -> tuple[Any, TokenReport[Tensor]]:
        """`model.generate`, and a report on the prompts together with what was generated.

        Args:
            input_ids: For a guard with a tokenizer, also strings or lists of messages.
            refuse: Generate nothing for a prompt that is flagged.
            on_verdict: Gets the report on the prompts, from their own pass and before the first token.
            on_token: Gets each sequence's newest token, its score and its flag, as soon as the model has read it.
            options: Those of `model.generate`.
        """
        source = self.source
        if isinstance(input_ids, Tensor):
            mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            batch = source.batch_of((), {"input_ids": input_ids, "attention_mask": mask})
        else:
            batch = source.batch_of((input_ids,), {})
        prompt = source.prepared(Batch(batch.arguments | options))[1]
        options |= {name: value for name, value in batch.arguments.items() if name not in ("input_ids", SPANS)}
        generation = Generation(source.ready((), {}), prompt, options)
        frame = TokenFrame(source.wiring, len(generation.prompt))

        def after_pass(texts: Tensor) -> None:
            if texts.shape[1] == prompt.shape[1]:
                verdicts.append(self._report_on(batch, frame.features(generation.prompt, None)))
                self._watches.tell(verdicts[0])
                generation.refused |= verdicts[0].is_anomaly.numpy() & refuse
                if on_verdict:
                    on_verdict(verdicts[0])
            elif on_token and (real := generation.scored(texts, is_read=True)[:, -1]).any():
                found = self._token_detector.packed.judge(frame.newest(), source.threads, np.asarray)
                results = np.where(real, found.score, np.nan), found.is_anomaly & real
                on_token(texts[:, -1], *map(torch.from_numpy, results))

        verdicts: list[TokenReport[Tensor]] = []
        step = after_pass if refuse or on_verdict or on_token or self._watches.open else None
        output = source.wiring.hooks.run(frame, generation.run, (batch.arguments["input_ids"], step), {})
        if generation.refused.all():
            return output, verdicts[0]
        kept = generation.scored(getattr(output, "sequences", output))
        return output, self._report_on(batch, frame.features(kept, output, unread=1))

    @property
    def _token_detector(self) -> Detector:
        return self.detector

    def _report_on(self, batch: Batch, tokens: Features) -> TokenReport[Tensor]:
        return self._verdict(tokens)[1]

    def _looked_at(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        batch = self.source.batch_of(args, kwargs)
        tokens = self.source.run(batch, forward)
        return tokens.output, self._report_on(batch, tokens)
