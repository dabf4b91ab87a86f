"""A user's message to a language model as a Source: the mean of its tokens' states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from rangead.detector import Detector, Features
from rangead.explanations import Explanation, explain_features
from rangead.faults import Trial, text_faults
from rangead.language.contexts import identity, in_other_context
from rangead.language.prompts import SPANS, Conversation, Prompter, conversations, message
from rangead.language.token_source import TokenSource
from rangead.models.batch import CLUSTER_ROWS, Batch, model_columns
from rangead.models.plan import Plan
from rangead.models.saved import Chat
from rangead.support import cluster
from rangead.support.progress import track
from rangead.torch.model import from_numpy, to_numpy

# So many conversations are sorted by length, and then read in passes of about so many tokens.
SORTED, PASS_TOKENS = 256, 1024


@dataclass
class Conversations:
    items: list[Conversation]
    identities: np.ndarray  # of the messages as they were given

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> Conversations:
        return Conversations([self.items[row] for row in np.arange(len(self))[rows]], self.identities[rows])


class ChatSource(TokenSource):
    """Its batches are `Conversations`, or token ids. It is given `tokens` once those are fitted."""

    kind, has_positions = "chat", False
    tokens: Detector

    def __init__(self, model: nn.Module, plan: Plan, tokenizer: Any) -> None:
        super().__init__(model, plan)
        self.prompter = Prompter(tokenizer)

    @property
    def saved(self) -> Any:
        return Chat(self.plan, self.prompter.sample, self.tokens)

    def batches(self, data: Any, action: str) -> Iterator[Any]:
        if cluster.is_dataset(data):
            data = (item for rows in data.iter_batches(batch_size=CLUSTER_ROWS) for item in model_columns(rows, ()))
        items = conversations(data)
        parts = iter(lambda: list(islice(items, SORTED)), [])
        return track((Conversations(part, np.array(list(map(identity, part)))) for part in parts), action)

    def varied(self, batch: Any) -> Any:
        if not self.prompter.has_template:
            return batch
        return replace(batch, items=[in_other_context(item, batch.items, self.takes_system) for item in batch.items])

    @cached_property
    def takes_system(self) -> bool:
        try:
            self.prompter.text([message("system", "a"), message("user", "b")])
        except Exception:  # a template refuses with an error of its own choice
            return False
        return True

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """Strings or messages, or the model's own arguments."""
        if args and isinstance(args[0], str | list | tuple):
            batch = self.tokenised(Conversations(list(conversations(args[0])), np.empty(0)))
            return Batch(batch.arguments | kwargs)
        return self.tokenised(super().batch_of(args, kwargs))

    def tokenised(self, batch: Conversations | Batch) -> Batch:
        if isinstance(batch, Conversations):
            return self.prompter.batch(batch.items, self.weight.device)
        if SPANS in batch.arguments:
            return batch
        real = self.prepared(batch)[1]
        return Batch(batch.arguments | {SPANS: self.prompter.spans_in(batch.arguments["input_ids"], real)})

    def features(self, batch: Any) -> Features:
        batch = self.tokenised(batch)
        values, lengths = np.empty((len(batch), self.wiring.layout.size), np.float32), np.empty(len(batch), np.float32)
        for rows, part in by_length(batch):
            found = self.messages(part, super().features(part))
            values[rows], lengths[rows] = found.values, found.lengths
        return Features(values, lengths=lengths)

    def messages(self, batch: Batch, tokens: Features) -> Features:
        """From the tokens that start with each message. Those with longer states say more, and weigh more."""
        lengths = np.diff(batch.arguments[SPANS].cpu().numpy())[:, 0].repeat(len(tokens) // max(len(batch), 1))
        values = np.full((len(tokens), tokens.values.shape[1]), np.nan, np.float32)
        for row, states, length in zip(values, tokens.by_input(tokens.values), lengths, strict=True):
            for span in self.wiring.layout.peaks if length else ():
                weights = np.linalg.norm(states[:length, span], axis=1) + 1e-20
                row[span] = weights @ states[:length, span] / weights.sum()
        return Features(values, lengths=lengths.astype(np.float32))

    def identities(self, batch: Any) -> np.ndarray:
        return batch.identities

    def explain(self, batch: Any, detector: Detector) -> list[Explanation]:
        batch = self.tokenised(batch)
        tokens = super().features(batch)
        found = explain_features(detector, self.messages(batch, tokens), self.threads)
        scores = tokens.placed(self.tokens.packed.judge(tokens.values, self.threads, np.asarray).score, np.nan)
        for explanation, row in zip(found, scores, strict=True):
            explanation.tokens = np.nan_to_num(row - np.nanmin(row, initial=np.inf))
        return found

    def faults(self, normal: Sequence[Any], random: np.random.Generator) -> Iterator[Trial]:
        """In the message alone."""
        for batch in map(self.tokenised, normal):
            ids, real, spans = (to_numpy(batch.arguments[name]) for name in ("input_ids", "attention_mask", SPANS))
            steps = real.cumsum(axis=1)  # the faults leave the token on either side of the message as it is
            around = (steps >= spans[:, :1]) & (steps <= spans[:, 1:] + 1) & (real > 0)
            for fault, after in text_faults(ids, around, self.prompter.tokenizer.vocab_size - 1, random):
                changed = batch.arguments | {"input_ids": from_numpy(after, batch.first)}
                yield Trial(fault, Batch(changed)[(after != ids).any(axis=1)])

    def as_given(self, batch: Any) -> np.ndarray:
        return super().as_given(self.tokenised(batch))

    def describe(self) -> tuple[str, list[str]]:
        return f"Chat monitor of {type(self.model).__name__}", self.saved.describe()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name == "tokens"}
        return type(self), (self.model, self.plan, self.prompter.tokenizer), state


def by_length(batch: Batch, passes: int = 1) -> Iterator[tuple[np.ndarray, Batch]]:
    """Rows of like length from a batch that is padded on the left, with no more padding than they need."""
    lengths = to_numpy(batch.arguments["attention_mask"].sum(dim=1))
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = max(lengths[order[0]], 1)
        rows, order = np.split(order, [max(1, passes * PASS_TOKENS // longest)])
        yield rows, batch[rows].map(lambda path, array, start=-longest: array if SPANS in path else array[:, start:])  # type: ignore[misc]
