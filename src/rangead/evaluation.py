"""How good a guard is at its threshold, for a user who may have no anomalies to try it on."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from textwrap import fill
from typing import Any

import numpy as np

from rangead.files import listed
from rangead.fitting import Fitted, Sample, numbered

FAULTED_INPUTS = 200
MOSTLY = 0.5  # a fault that is caught less often than this is named as one that the guard misses
SURPRISING = 0.01  # the chance under which a count of false alarms contradicts the stated rate
ENOUGH_ALARMS = 14  # among the calibration scores; with more, the real rate is within about half of the stated one


@dataclass(frozen=True)
class Share:
    """So many of `total` inputs were `flagged`. The true share lies from `low` to `high`, with 95% confidence."""

    flagged: int
    total: int
    share: float
    low: float
    high: float

    @staticmethod
    def of(flagged: int, total: int, clumping: float = 1) -> Share:
        """Clopper and Pearson's interval. Flags that come in clumps count for as many fewer."""
        from scipy.stats import beta

        hits, misses = flagged / clumping, (total - flagged) / clumping
        low, high = beta.ppf(0.025, hits, misses + 1) if hits else 0, beta.ppf(0.975, hits + 1, misses) if misses else 1
        return Share(flagged, total, flagged / total, float(low), float(high))

    def __str__(self) -> str:
        return f"{self.share:6.1%}  ({self.low:.1%} to {self.high:.1%}; {self.flagged:,} of {self.total:,})"


@dataclass(frozen=True)
class Evaluation:
    """What `Guard.evaluate` found. Print it.

    Attributes:
        stated_rate: The false-alarm rate that the guard states.
        false_alarms: The normal inputs that it flagged.
        anomalies: The real anomalies that it flagged, if any were given.
        faults: For each fault that was made from unflagged normal inputs, those that it flagged.
        missed: The faults that mostly pass, each with the columns in which they do, if there are columns.
        advice: Sentences on what the guard cannot see, and on its calibration.
    """

    stated_rate: float
    false_alarms: Share
    anomalies: Share | None
    faults: dict[str, Share]
    missed: dict[str, list[str]]
    advice: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        caught = ({"your anomalies": self.anomalies} if self.anomalies else {}) | self.faults
        width = max(map(len, caught), default=0)
        lines = [f"False alarms: {str(self.false_alarms).strip()}. The guard states {self.stated_rate:.1%}."]
        lines += ["Caught at this threshold:"] * bool(caught)
        lines += [f"  {name:{width}} {share}" for name, share in caught.items()]
        return "\n".join(
            [*lines, *(fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in self.advice)]
        )


def evaluate(fitted: Fitted, normal: Iterable[Any], anomalies: Iterable[Any] | None) -> Evaluation:
    """`normal` and `anomalies` are batches of the guard's source."""
    source, seed = fitted.source, fitted.settings.seed

    def flags_of(batch: Any) -> np.ndarray:
        pieces = source.pieces(batch) if len(batch) else ()
        found = (fitted.detector.judge(source.features(piece), source.threads).is_anomaly for piece in pieces)
        return np.concatenate([np.empty(0, bool), *found])

    def share_of(parts: list[np.ndarray], what: str) -> Share:
        if not len(flags := np.concatenate([np.empty(0, bool), *parts])):
            raise ValueError(f"The {what} no rows.")
        runs = np.diff(np.flatnonzero(np.diff(flags, prepend=False, append=False)))[::2]
        clumping = np.average(runs, weights=runs) if source.window and len(runs) else 1
        return Share.of(int(flags.sum()), len(flags), clumping)

    passed, seen = Sample(FAULTED_INPUTS, seed, source.kept), []
    for batch, numbers in numbered(normal, 0):
        seen.append(flags := flags_of(batch))
        if (wanted := ~flags & passed.wants(numbers)).any():
            passed.add(source.kept(batch, wanted), numbers[wanted])
    false_alarms = share_of(seen, "normal data has")
    real = None if anomalies is None else share_of(list(map(flags_of, anomalies)), "anomalies have")

    tallies: dict[str, dict[str | None, Any]] = defaultdict(lambda: defaultdict(int))
    for trial in source.faults(passed.ordered()[0], np.random.default_rng(seed)) if passed.parts else ():
        if len(flags := flags_of(trial.batch)):
            events = flags.reshape(-1, trial.span)
            tallies[trial.fault][trial.column] += np.array([events.any(axis=1).sum(), len(events)])
    faults = {fault: Share.of(*np.sum([*by_column.values()], axis=0).tolist()) for fault, by_column in tallies.items()}
    missed = {
        fault: [column for column in weak if column]
        for fault, by_column in tallies.items()
        if (weak := [column for column, (hits, total) in by_column.items() if hits < MOSTLY * total])
    }
    advice = _on_blindness(missed, tallies, source.unseen, real) + _on_calibration(fitted, false_alarms)
    return Evaluation(fitted.detector.threshold.false_alarm_rate, false_alarms, real, faults, missed, advice)


def _on_blindness(
    missed: dict[str, list[str]], tried: dict[str, Any], unseen: list[str], real: Share | None
) -> list[str]:
    everywhere = [fault for fault, columns in missed.items() if len(columns) in (0, len(tried[fault]))]
    advice = [f"It mostly misses {', '.join(everywhere)}."] * bool(everywhere)
    advice += [f"It mostly misses {fault} in {listed(missed[fault])}." for fault in missed if fault not in everywhere]
    advice += [f"It does not compare {listed(unseen)} with the normal values."] if unseen else []
    if real is None:
        advice.append("These faults are made up. Real anomalies may be harder to see, so pass any that you have.")
    elif real.share < MOSTLY:
        advice.append("It misses most of your anomalies. Fitting with ten of them as known anomalies should help.")
    return advice


def _on_calibration(fitted: Fitted, found: Share) -> list[str]:
    """The stated rate is a mean over calibration sets. For this guard's own set it follows a beta distribution."""
    from scipy.stats import beta, betabinom

    threshold, advice = fitted.detector.threshold, []
    rows, rate = len(threshold.reference), threshold.false_alarm_rate
    shape = rate * (rows + 1), max((1 - rate) * (rows + 1), 1e-9)
    low, high = beta.ppf([0.025, 0.975], *shape)
    if betabinom.sf(found.flagged - 1, found.total, *shape) < SURPRISING and found.low > rate:
        advice.append(
            "It flags more of these inputs than its rate explains, so they differ from its calibration data. "
            "If they are normal, calibrate or fit on inputs like them."
        )
    elif betabinom.cdf(found.flagged, found.total, *shape) < SURPRISING and found.high < rate:
        advice.append(
            "It flags fewer of these inputs than its rate explains. If it was fitted on them, evaluate on others. "
            "If not, calibrating on them would let it catch more."
        )
    if shape[0] < ENOUGH_ALARMS - 1e-6 and fitted.settings.by_rate:
        wanted = round((1 + ENOUGH_ALARMS) / fitted.settings.rate)
        advice.append(
            f"Its threshold rests on {rows:,} normal inputs, so its real rate may be anywhere from {low:.2%} to "
            f"{high:.2%}. More calibration data would help, up to about {wanted:,} inputs."
        )
    return advice
