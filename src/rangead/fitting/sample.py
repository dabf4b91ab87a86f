"""A uniform sample of a stream of inputs, the same however the stream is batched or sharded."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import numpy as np

# Takes the inputs that leave a sample, and their numbers.
Release = Callable[[Any, np.ndarray], None]


def random_keys(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A random 64-bit key for each number, by SplitMix64. Different numbers never share one."""
    mixed = numbers.astype(np.uint64) + np.uint64((1 + int(seed)) * 0x2545F4914F6CDD1D % 2**64)
    for factor, shift in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed


class Sample:
    """The `size` inputs with the lowest keys, as parts of batches with their inputs' numbers."""

    def __init__(self, size: int, seed: int, take: Callable[[Any, np.ndarray], Any] = getitem) -> None:
        self.size, self.seed, self.take = size, seed, take
        self.parts: list[tuple[Any, np.ndarray]] = []
        self.seen = self._held = 0
        self._limit = np.uint64(2**64 - 1)

    def wants(self, numbers: np.ndarray) -> np.ndarray:
        return random_keys(numbers, self.seed) < self._limit

    def add(self, part: Any, numbers: np.ndarray, release: Release | None = None) -> None:
        self.seen += len(numbers)
        self._sift(part, numbers, release)
        if self._held > self.size + self.size // 4:  # the slack lets this run rarely
            self.shrink(self.size, release)

    def merge(self, other: Sample, release: Release | None = None) -> Sample:
        seen = self.seen + other.seen
        for part, numbers in other.parts:
            self.add(part, numbers, release)
        self.seen = seen
        return self

    def shrink(self, size: int, release: Release | None = None) -> None:
        if self._held > size:
            keys = random_keys(np.concatenate([numbers for _, numbers in self.parts]), self.seed)
            parts, self.parts, self._held = self.parts, [], 0
            self._limit = np.partition(keys, size)[size]
            for part, numbers in parts:
                self._sift(part, numbers, release)

    def ordered(self, release: Release | None = None) -> tuple[list[Any], list[np.ndarray]]:
        """The parts and their numbers, in the stream's order."""
        self.shrink(self.size, release)
        self.parts.sort(key=lambda pair: pair[1][0])
        return [part for part, _ in self.parts], [numbers for _, numbers in self.parts]

    def whole(self, concatenate: Callable[[list[Any]], Any]) -> tuple[Any, np.ndarray]:
        parts, numbers = self.ordered()
        return concatenate(parts), np.concatenate(numbers)

    def _sift(self, part: Any, numbers: np.ndarray, release: Release | None) -> None:
        stays = self.wants(numbers)
        if count := int(stays.sum()):
            self.parts.append((self.take(part, stays), numbers[stays]))
            self._held += count
        if release and count < len(numbers):
            release(self.take(part, ~stays) if count else part, numbers[~stays])
