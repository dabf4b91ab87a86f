"""An alarm for the stream as a whole, with a chance of ever being false that is stated.

Scores fall into bins cut at calibration scores. With no drift, the next bin has exactly the
chances of a Polya urn that holds the calibration rows and every input since, so the error of
a small calibration set is allowed for. We bet against those chances, on several kinds of
change and on every starting time, from one unit of money in all. By Ville's inequality it
ever grows to 1 / chance with at most that chance.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from rangead.detector import Report
from rangead.format import archive
from rangead.format.schema import stored
from rangead.guard import Guard
from rangead.kernels.threads import kernel
from rangead.support.atomic import PathLike

# As calibration percentiles; finer at the top, where a few odd inputs show.
BIN_EDGES = (0.03, 0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.97, 0.985, 0.995)
# The changes that we bet on: this share of inputs moves by this many standard deviations.
CHANGES = (
    (1, 0.15), (1, 0.4), (1, 1), (1, 2.5), (1, -0.25), (1, -1),
    (0.02, 3), (0.08, 3), (0.3, 3), (0.1, 1.5), (0.3, 1.5),
)  # fmt: skip
# Scores get a random addition under this size, so that none tie.
JITTER = 0.01
# The money for later starting times starts to run out after this many inputs.
PACE = 100
# Columns of `runs`. Sums since START follow: of percentiles, of flags, and of each layer's share.
WEALTH, BEST, START, SUMS = 0, 1, 2, 3


@dataclass(frozen=True)
class Drift:
    """Attributes:
    since: The likeliest first changed input, counted from 0.
    raised_at: The input that raised the alarm.
    percentile: The mean calibration percentile of the scores since; 0.5 is no change.
    flagged: The share of the inputs since that were flagged.
    layers: Each layer's share of neurons outside, before and since; the largest change first.
    """

    since: int
    raised_at: int
    percentile: float
    flagged: float
    layers: dict[str, tuple[float, float]]

    def __str__(self) -> str:
        layers = [f"{name} {before:.2%} to {after:.2%}" for name, (before, after) in self.layers.items()]
        return (
            f"Drift since input {self.since:,} (raised at {self.raised_at:,}): scores now lie at percentile "
            f"{100 * self.percentile:.0f} on average, not 50, and {self.flagged:.1%} are flagged. "
            f"Neurons outside: {', '.join(layers[:3])}."
        )


@stored("drift state")
@dataclass(frozen=True)
class DriftState:
    chance: float
    layers: tuple[str, ...]
    usual_share: float
    jitter: float
    pace: float
    edges: np.ndarray
    percentiles: np.ndarray  # of each bin
    urn: np.ndarray
    odds: np.ndarray  # [change, bin]
    runs: np.ndarray  # [change, column]
    totals: np.ndarray  # as the sums of `runs`, over the whole stream
    marks: np.ndarray  # inputs seen, the input that raised the alarm or -1, the change that did

    def __post_init__(self) -> None:
        bins, changes, sums = len(self.edges) + 1, len(self.odds), 2 + len(self.layers)
        expected = [(bins - 1,), (bins,), (bins,), (changes, bins), (changes, SUMS + sums), (sums,), (3,)]
        shapes = [array.shape for array in self.arrays]
        if shapes != expected or not 0 <= self.marks[2] < changes or not self.pace > 0:
            raise ValueError("the drift alarm's arrays do not fit together")

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.edges, self.percentiles, self.urn, self.odds, self.runs, self.totals, self.marks


class DriftAlarm:
    """Feed it the Reports of live traffic, in order; it says when the stream has changed.

    Args:
        monitor: A fitted guard. Its calibration rows stand for normal traffic.
        chance: The chance of ever raising a false alarm, however long the stream runs. It holds
            when the calibration rows and the traffic are independent draws from one source.
    """

    def __init__(self, monitor: Guard[Any], chance: float = 0.01) -> None:
        if not 0 < chance < 1:
            raise ValueError(f"chance must be between 0 and 1, got {chance!r}.")
        if not isinstance(monitor, Guard) or monitor.source.window:
            raise TypeError("DriftAlarm needs a monitor or RangeAD. The steps of a series are not independent.")
        scores = monitor.detector.threshold.untied
        scores = np.sort(scores + JITTER * np.random.default_rng(0).random(len(scores)))
        gaps = len(scores) + 1
        ranks = np.unique(np.clip(np.round(np.array(BIN_EDGES) * gaps), 1, gaps - 1)).astype(int)
        cuts = np.array([0, *ranks, gaps]) / gaps
        normal, shares = NormalDist(), np.diff(cuts)
        moved = [np.diff([0, *(normal.cdf(normal.inv_cdf(cut) - by) for cut in cuts[1:-1]), 1]) for _, by in CHANGES]
        odds = np.array([1 - part + part * after / shares for (part, _), after in zip(CHANGES, moved, strict=True)])
        layers, sums = tuple(monitor.layers), 2 + len(monitor.layers)
        self.state = DriftState(
            chance, layers, 2 * monitor.fitted.settings.tail, JITTER, PACE, scores[ranks - 1],
            cuts[:-1] + shares / 2, shares * gaps, odds, np.zeros((len(odds), SUMS + sums)),
            np.zeros(sums), np.array([0, -1, 0]),
        )  # fmt: skip

    def update(self, report: Report[Any]) -> bool:
        """True once the stream has drifted. It stays true; start a new alarm after dealing with it."""
        state, report = self.state, report.numpy()
        score, flags = np.atleast_1d(report.score), np.atleast_1d(report.is_anomaly)
        shares = np.atleast_2d(report.layer_fraction)
        if shares.shape != (len(score), len(state.layers)) or flags.shape != score.shape:
            raise ValueError(f"This alarm's monitor has {len(state.layers)} layers; the report has {shares.shape[1]}.")
        terms = 1 / state.chance, float(state.jitter), float(state.pace)
        _bet(score, flags, shares, terms, state.arrays)
        return self.drifted

    @property
    def chance(self) -> float:
        return self.state.chance

    @property
    def seen(self) -> int:
        return int(self.state.marks[0])

    @property
    def drifted(self) -> bool:
        return bool(self.state.marks[1] >= 0)

    @property
    def evidence(self) -> float:
        """Starts at 1; the alarm is raised when it reaches `1 / chance`."""
        return float(self.state.runs[:, WEALTH].sum() + _unspent(self.seen, float(self.state.pace)))

    @property
    def drift(self) -> Drift | None:
        """Since when, by how much and in which layers; None while there is no alarm."""
        state = self.state
        if not self.drifted:
            return None
        run = state.runs[state.marks[2]]
        since = int(run[START])
        after = run[SUMS:] / (self.seen - since)
        before = (state.totals - run[SUMS:])[2:] / since if since else np.full(len(state.layers), state.usual_share)
        order = np.argsort(-np.abs(after[2:] - before), kind="stable")
        layers = {state.layers[i]: (float(before[i]), float(after[2 + i])) for i in order}
        return Drift(since, int(state.marks[1]), float(after[0]), float(after[1]), layers)

    def save(self, path: PathLike) -> None:
        """`rangead.load` resumes from here."""
        archive.write(path, "drift", [self.state])

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.of(*archive.read(path, "drift"))

    @classmethod
    def of(cls, state: DriftState) -> Self:
        alarm = cls.__new__(cls)
        alarm.state = state
        return alarm

    def __str__(self) -> str:
        return str(self.drift or f"No drift in {self.seen:,} inputs (chance of a false alarm: {self.chance:.2%}).")


@kernel
def _unspent(seen: int, pace: float) -> float:
    """The money kept for later starting times. It runs out so slowly that a late change costs little more."""
    return 1 / (1 + np.log1p(seen / pace))


@kernel
def _uniform(counter: int) -> float:
    """SplitMix64: random, yet the same however the stream is batched, saved and resumed."""
    mixed = np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(mixed ^ (mixed >> np.uint64(31))) / 2.0**64


@kernel
def _bet(score: np.ndarray, flags: np.ndarray, shares: np.ndarray, terms: Any, arrays: Any) -> None:
    goal, jitter, pace = terms
    edges, percentiles, urn, odds, runs, totals, marks = arrays
    values = np.empty_like(totals)
    for row in range(len(score)):
        seen = marks[0]
        drawn = np.searchsorted(edges, score[row] + jitter * _uniform(seen))
        values[0], values[1] = percentiles[drawn], flags[row]
        for layer in range(shares.shape[1]):
            values[2 + layer] = shares[row, layer]
        wealth, balls = _unspent(seen + 1, pace), urn.sum()
        stake = (_unspent(seen, pace) - wealth) / len(odds)
        for change in range(len(odds) if marks[1] < 0 else 0):
            if runs[change, BEST] <= stake:  # starting now is likelier than any earlier start
                runs[change, BEST], runs[change, START], runs[change, SUMS:] = stake, seen, 0
            fair = 0.0
            for other in range(len(urn)):
                fair += urn[other] * odds[change, other]
            gain = odds[change, drawn] * balls / fair
            runs[change, WEALTH] = (runs[change, WEALTH] + stake) * gain
            runs[change, BEST] *= gain
            wealth += runs[change, WEALTH]
        for index in range(len(values)):
            totals[index] += values[index]
            for change in range(len(odds)):
                runs[change, SUMS + index] += values[index]
        if marks[1] < 0 and wealth >= goal:
            marks[1], marks[2] = seen, runs[:, BEST].argmax()
        urn[drawn] += 1
        marks[0] += 1
