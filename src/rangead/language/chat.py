"""A guard for a chat model: a verdict on the user's message, and a score for each token from there on."""

from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rangead.detector import Detector, Features, Report, TokenReport
from rangead.fitting import Fitted, Settings, fit_more, fit_source, with_inputs, with_rate
from rangead.format import archive
from rangead.language.chat_source import ChatSource, Conversations, by_length
from rangead.language.prompts import Conversation, Prompter, conversations, message
from rangead.language.token_source import TokenSource
from rangead.language.tokens import TokenMonitor
from rangead.models.batch import Batch, model_columns
from rangead.models.plan import Plan
from rangead.support import cluster
from rangead.support.atomic import PathLike
from rangead.support.notes import silenced
from rangead.torch.model import check_model, leading_weight, trial

# The first block knows the words, the middle ones the topic, and the last ones only the next token.
DEPTHS = (0, 0.45, 0.75)
# Single tokens are learnt from so many conversations, to which the model adds a reply if they have none.
REPLIED, REPLY_TOKENS = 160, 40
FEWEST_MESSAGES = 30


class ChatMonitor(TokenMonitor):
    """What `rangead.fit_tokens` returns when it is given a tokenizer."""

    source_type = ChatSource
    source: ChatSource
    extras = ("tokenizer",)

    @classmethod
    def prepare(
        cls, model: Any, data: Any, layers: Any, settings: Settings, tokenizer: Any = None
    ) -> tuple[ChatSource, Any, bool]:
        model, prompter, data = check_model(model), Prompter(tokenizer), cluster.settled(data)
        if cluster.is_dataset(data):
            sample = list(conversations(model_columns(data.take_batch(REPLIED), ())))
        else:
            data = list(conversations(data))
            sample = [data[row] for row in np.random.default_rng(settings.seed).permutation(len(data))[:REPLIED]]
        if len(sample) < FEWEST_MESSAGES:
            raise ValueError(f"A chat guard needs at least {FEWEST_MESSAGES} normal messages; got {len(sample)}.")
        shortest = prompter.batch(sorted(sample, key=lambda item: len(str(item)))[:4], leading_weight(model).device)
        first = Batch({name: shortest.arguments[name] for name in ("input_ids", "attention_mask")})
        plan, inputs_vary = TokenSource.discover(model, first, _blocks(model) if layers is None else layers, settings)
        source = ChatSource(model, _in_role(plan, "message"), tokenizer)
        try:
            source.tokens = _fit_single_tokens(source, sample, settings)
        except BaseException:
            source.close()
            raise
        return source, data, inputs_vary

    @classmethod
    def load(cls, path: PathLike, model: Any, tokenizer: Any = None) -> Self:
        """As `rangead.load`, for a file of this kind of guard."""
        chat, *rest = archive.read(path, ChatSource.kind)
        if tokenizer is None or Prompter(tokenizer).sample != chat.sample:
            raise ValueError(f"{path} needs the tokenizer that it was fitted with: load(path, model, tokenizer=...).")
        ChatSource.check_saved(check_model(model), chat.plan, path)
        source = ChatSource(model, chat.plan, tokenizer)
        source.tokens = chat.tokens
        return cls(Fitted(source, *rest))

    def partial_fit(self, data: Any) -> Self:
        """As for any guard. The ranges of single tokens take the new messages in too."""
        source, batches = self.source, list(self.batches(data, ""))
        fitted, parts = fit_more(self.fitted, batches), (by_length(source.tokenised(batch)) for batch in batches)
        rows = (Features(TokenSource.features(source, part).values) for _, part in chain.from_iterable(parts))
        with silenced():
            source.tokens = with_inputs(source.tokens, source, rows, _for_tokens(source.tokens, fitted.settings))
        self._adopt(fitted)
        return self

    @property
    def _token_detector(self) -> Detector:
        return self.source.tokens

    def _report_on(self, batch: Batch, tokens: Features) -> TokenReport[Tensor]:
        source = self.source
        verdict = self.detector.judge(source.messages(batch, tokens), source.threads)
        single: Report[np.ndarray] = source.tokens.packed.judge(tokens.values, source.threads, np.asarray)
        by_token = tokens.placed(single.score, np.nan), tokens.placed(single.is_anomaly, False)
        return TokenReport(*chain(vars(verdict.numpy()).values(), by_token)).map(torch.from_numpy)


def _blocks(model: nn.Module) -> list[str] | None:
    """Those at `DEPTHS` of the largest stack of blocks. Their outputs are the residual stream."""
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    name = max(stacks, key=lambda name: sum(weight.numel() for weight in stacks[name].parameters()), default=None)
    return None if name is None else [f"{name}.{round(depth * (len(stacks[name]) - 1))}" for depth in DEPTHS]


def _in_role(plan: Plan, role: Any) -> Plan:
    return replace(plan, taps=tuple(replace(tap, role=role) for tap in plan.taps))


def _fit_single_tokens(source: ChatSource, sample: list[Conversation], settings: Settings) -> Detector:
    """On messages and replies together, so that the model's own words are nothing unusual."""
    batch = source.varied(Conversations(sample, np.empty(0)))
    waiting = [item for item in batch.items if item[-1]["role"] != "assistant"]
    if source.prompter.has_template and hasattr(source.model, "generate") and waiting:
        batch.items = [item for item in batch.items if item[-1]["role"] == "assistant"] + _replied(source, waiting)
    plain = settings.without_threshold()
    with closing(TokenSource(source.model, _in_role(source.plan, "residual"))) as tokens:
        detector = fit_source(tokens, (part for _, part in by_length(source.tokenised(batch))), plain).detector
    assert detector.position_threshold
    detector = replace(detector, threshold=detector.position_threshold, position_threshold=None, lengths=None)
    return with_rate(detector, _for_tokens(detector, settings))


def _for_tokens(detector: Detector, settings: Settings) -> Settings:
    return settings.with_threshold({"false_alarm_rate": max(settings.rate, 1.001 / len(detector.threshold.reference))})


def _replied(source: ChatSource, prompts: list[Conversation]) -> list[Conversation]:
    model: Any = source.model
    prompter, found, device = source.prompter, [], source.weight.device
    # The model may sample, which must neither depend on the user's random stream nor advance it.
    with trial(), torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        torch.default_generator.manual_seed(0)
        for rows, part in by_length(prompter.batch(prompts, device), 4):
            ids, mask = part.arguments["input_ids"], part.arguments["attention_mask"]
            room = getattr(model.config, "max_position_embeddings", 2**30) - ids.shape[1]
            options = dict(max_new_tokens=max(1, min(REPLY_TOKENS, room // 2)), return_dict_in_generate=True)
            output = model.generate(ids, attention_mask=mask, pad_token_id=prompter.padding, **options)
            replies = prompter.tokenizer.batch_decode(output.sequences[:, ids.shape[1] :], skip_special_tokens=True)
            found += [[*prompts[row], message("assistant", text)] for row, text in zip(rows, replies, strict=False)]
    return found
