"""From strings and chat messages to token ids, and where the user's last message lies among those."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rangead.models.batch import Batch

Conversation = list[Mapping[str, Any]]
# Goes with a batch's arguments: where each message starts and stops, counted over the real tokens.
SPANS = "rangead spans"
SAMPLE = "Guard 12 cafés, then stop."


def as_conversation(item: Any) -> Conversation:
    """A string is a user's message."""
    messages = [message("user", item)] if isinstance(item, str) else item
    if not isinstance(messages, Sequence | np.ndarray) or not all(
        isinstance(m, Mapping) and "role" in m for m in messages
    ):
        raise TypeError(
            "With a tokenizer, each input is a string, or a list of messages such as "
            f'{{"role": "user", "content": "Hi"}}. Got {type(item).__name__}.'
        )
    if not any(m["role"] == "user" for m in messages):
        raise ValueError("A conversation has no message of the user's, so there is nothing to judge.")
    return list(messages)


def conversations(data: Any) -> Iterator[Conversation]:
    """One string or one list of messages is a single input."""
    single = isinstance(data, Sequence) and len(data) and (isinstance(data, str) or isinstance(data[0], Mapping))
    return map(as_conversation, [data] if single or isinstance(data, str) else data)


def message(role: str, content: Any) -> Mapping[str, Any]:
    return {"role": role, "content": content}


def last_of_user(conversation: Conversation) -> int:
    return max(index for index, given in enumerate(conversation) if given["role"] == "user")


class Prompter:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "decode") or not callable(tokenizer):
            raise TypeError(f"tokenizer must be a Hugging Face tokenizer; got {type(tokenizer).__name__}.")
        self.tokenizer, self.has_template = tokenizer, bool(getattr(tokenizer, "chat_template", None))
        self.padding = (tokenizer.eos_token_id or 0) if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @property
    def sample(self) -> tuple[int, ...]:
        return tuple(self.tokenizer([SAMPLE], add_special_tokens=False)["input_ids"][0])

    def batch(self, given: Sequence[Conversation], device: torch.device) -> Batch:
        """Padded on the left, as generating needs."""
        places = list(map(last_of_user, given))
        # The same text without the message shows where it starts, and the same without any reply where it stops.
        asked = [whole[: at + 1] for whole, at in zip(given, places, strict=True)]
        empty = [[*prompt[:-1], {**prompt[-1], "content": ""}] for prompt in asked]
        answered = [whole for whole, prompt in zip(given, asked, strict=True) if len(whole) > len(prompt)]
        found = self._encoded([self.text(part) for part in (*asked, *empty, *answered)])
        count, longer = len(given), iter(found[2 * len(given) :])
        texts = [ids if len(a) == len(b) else next(longer) for ids, a, b in zip(found, given, asked, strict=False)]
        ids = np.full((count, max(map(len, texts), default=0)), -1)
        for row, text in zip(ids, texts, strict=True):
            row[len(row) - len(text) :] = text
        arrays = {"input_ids": np.where(ids < 0, self.padding, ids), "attention_mask": (ids >= 0).astype(np.int64)}
        spans = torch.tensor(list(map(_span, found[:count], found[count:], strict=False))).view(count, 2)
        return Batch({name: torch.tensor(values, device=device) for name, values in arrays.items()} | {SPANS: spans})

    def spans_in(self, ids: Tensor, real: np.ndarray) -> Tensor:
        """For prompts that the app has tokenised itself. A text that is no chat is all message."""
        texts = [row[kept].tolist() for row, kept in zip(ids.cpu().numpy(), real, strict=True)]
        return torch.tensor(list(map(self._span_in, texts))).view(len(texts), 2)

    def text(self, conversation: Conversation) -> str:
        if self.has_template:
            waits = conversation[-1]["role"] != "assistant"
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=waits)
        if len(conversation) > 1:
            raise ValueError("This tokenizer has no chat template, so each input must be one string.")
        return conversation[0]["content"]

    def _span_in(self, ids: list[int]) -> tuple[int, int]:
        written = self.tokenizer.decode(ids) if self._marks else ""
        if not (self._marks and (openings := list(self._marks[0].finditer(written)))):
            return _span(ids, self._encoded([""])[0])
        closing = self._marks[1].search(written, start := openings[-1].end())
        stop = closing.start() if closing and closing.group() else len(written)

        def reach(count: int) -> int:
            return len(self.tokenizer.decode(ids[:count]))

        first = bisect_right(range(len(ids) + 1), start, key=reach) - 1
        return first, bisect_left(range(len(ids)), stop, first, key=reach) if start < stop else first

    @cached_property
    def _marks(self) -> list[re.Pattern[str]]:
        """What the template writes before and after each message of the user's. Decoding may change its spaces."""
        if not self.has_template:
            return []
        turns = [message(role, "<<rangead>>") for role in ("user", "assistant", "user")]
        first, after_first, second, last = self.text(turns).split("<<rangead>>")
        marks = _shared(first[::-1], second[::-1])[::-1].lstrip(), _shared(after_first, last).rstrip()
        spaced = (r"\s*".join(map(re.escape, re.split(r"\s+|(?<=\S)\b(?=\S)", mark))) for mark in marks)
        return [re.compile(pattern, re.IGNORECASE) for pattern in spaced] if marks[0] else []

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=not self.has_template)["input_ids"] if texts else []


def _shared[Text: (str, list[int])](first: Text, second: Text) -> Text:
    """What both start with."""
    return first[: next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))]


def _span(ids: list[int], without: list[int]) -> tuple[int, int]:
    """A text's first token is left out, since models park attention there and its state dwarfs all others."""
    start = len(_shared(ids, without))
    stop = len(ids) - len(_shared(ids[start:][::-1], without[start:][::-1]))
    return max(start, int(stop > 1)), stop
