"""Which normal inputs teach the guard, and which are held out to set its threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rangead.fitting.settings import Settings
from rangead.methods import FREQUENT_COUNT

# Sequences get a larger share, since a third of those held out only show what length does.
HELD_OUT_SHARE, SEQUENCE_SHARE = 0.2, 0.3
# Twenty alarms at 1% pin the threshold well enough; more rows are better spent on the ranges.
MAX_HELD_OUT, MAX_SEQUENCES = 2000, 4000
# With fewer held-out inputs than these, the threshold would swing with the seed, so others take turns.
ENOUGH_HELD_OUT, MOST_TURNS = 1499, 6
# An input is truly frequent if it comes more often than joins and oversampling repeat one, and is a good
# part of the data; if there are very few different ones; or if chance explains most of its repeats.
FREQUENT_SHARE, FEWEST_DISTINCT, CHANCE_FACTOR = 0.005, 10, 4


@dataclass(frozen=True)
class Split:
    """Places in a sample of inputs. Those in `training` are in random order."""

    training: np.ndarray
    held_out: np.ndarray
    takes_turns: bool = False

    def turns(self, settings: Settings, eligible: int | None = None) -> Iterator[Split]:
        """Further splits, each of which holds out as many other inputs, from the first `eligible` training ones."""
        size, wanted = len(self.held_out), max(ENOUGH_HELD_OUT, rows_needed(settings))
        if self.takes_turns:
            scores = min(size + len(self.training[:eligible]), size * min(math.ceil(wanted / size), MOST_TURNS))
            spare = _whole_alarms(scores, settings) - size
            for start in range(0, spare, size):
                held = slice(start, min(start + size, spare))
                yield Split(np.append(np.delete(self.training, held), self.held_out), self.training[held])


def split_rows(
    identities: np.ndarray,
    by_chance: np.ndarray | None,
    inputs: int,
    settings: Settings,
    share: float = HELD_OUT_SHARE,
    most: int = MAX_HELD_OUT,
    eligible: np.ndarray | None = None,
    may_turn: bool = True,
) -> Split:
    """For a uniform sample of so many independent `inputs`, in which equal ones share an identity.

    Copies, as after a join, are not new data: one of them is on one side, and the others on
    neither. Inputs that are truly frequent will come again, so they are on both. `by_chance` is
    how often each would come without copying, and only `eligible` ones can be held out.
    """
    _, groups, sizes = np.unique(identities, return_inverse=True, return_counts=True)
    copies, count = sizes[groups], len(groups)
    frequent = (copies >= max(FREQUENT_COUNT, FREQUENT_SHARE * count)) | (len(sizes) < FEWEST_DISTINCT)
    frequent |= by_chance is not None and copies <= CHANCE_FACTOR * by_chance
    # A confidence is a bound for one guard, so only that guard's scores may count. The same goes for
    # a frequent input, all of whose copies would be flagged if another turn's guard scored them a little lower.
    may_turn &= settings.confidence is None and settings.contamination is None
    may_turn &= bool(copies[frequent].max(initial=0) <= max(2, settings.rate * count / 2))
    units, copies = np.where(frequent, count + np.arange(count), groups), np.where(frequent, 1, copies)
    # Drawn input by input, so that each is held out as often as it will come in service.
    order = np.random.default_rng([settings.seed, 4]).permutation(count)
    order = order if eligible is None else order[np.argsort(~eligible[order], kind="stable")]
    order = order[np.sort(np.unique(units[order], return_index=True)[1])]
    distinct = max(round(inputs / copies.mean()), min(len(order), 2 * rows_needed(settings)))
    pool = len(order) if eligible is None else int(eligible[order].sum())
    needed, held = rows_needed(settings), max(1, int(distinct * share))
    turns = may_turn and held < max(ENOUGH_HELD_OUT, needed) and max(needed, 1.4 * held) <= pool
    held = held if turns else min(held_out_count(distinct, settings, share, most), pool)
    return Split(order[held:], order[:held], turns)


def rows_needed(settings: Settings) -> int:
    """The fewest calibration rows that support the rate asked for."""
    if settings.confidence is not None:
        return math.ceil(math.log1p(-settings.confidence) / math.log1p(-settings.rate))
    return math.ceil(1 / settings.rate - 1e-9) - 1 if settings.false_alarm_rate else 1


def held_out_count(inputs: int, settings: Settings, share: float = HELD_OUT_SHARE, most: int = MAX_HELD_OUT) -> int:
    """Never more than half of the inputs."""
    needed, held = rows_needed(settings), min(int(inputs * share), most)
    if 2 * needed > inputs:
        raise ValueError(
            f"{asked(settings)} needs {needed:,} held-out rows, so at least {2 * needed:,} "
            f"normal rows (or {needed:,} passed as calibration); got {inputs:,}, without copies."
        )
    return max(_whole_alarms(held, settings), needed)


def _whole_alarms(scores: int, settings: Settings) -> int:
    """Scores past the last whole multiple of 1/rate would only lower the rate under the one asked."""
    alarms = math.floor(settings.rate * (scores + 1) + 1e-9)
    return math.ceil(alarms / settings.rate - 1e-9) - 1 if alarms else scores


def alarm_rank(rows: int, settings: Settings) -> int:
    """k, for an alarm above the k-th highest calibration score."""
    if settings.confidence is None:
        return min(rows, max(1, math.floor(settings.rate * (rows + 1) + 1e-9)))
    from scipy.stats import binom

    chances = binom.cdf(np.arange(rows), rows, settings.rate)
    return int((chances <= 1 - settings.confidence + 1e-12).sum())


def asked(settings: Settings) -> str:
    if settings.false_alarm_rate is None and settings.confidence is None:
        return "A threshold"
    confidence = f" at confidence {settings.confidence:g}" if settings.confidence else ""
    return f"A false-alarm rate of {settings.rate:g}{confidence}"
