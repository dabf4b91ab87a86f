"""The options that every way of fitting shares."""

from dataclasses import dataclass, replace
from numbers import Integral, Real


@dataclass(frozen=True)
class Settings:
    """See `rangead.fit` for the meaning of each option."""

    method: str = "auto"
    quantile: float | None = None
    borders: str = "quantile"
    factor: float | None = None
    false_alarm_rate: float | None = None
    confidence: float | None = None
    neuron_fraction: float | None = None
    contamination: float | None = None
    max_neurons: int | None = None
    max_rows: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_choice("method", ("auto", "paper"))
        self._check_choice("borders", ("quantile", "iqr", "extrema"))
        self._check_number("quantile", 0, 0.5, closed=True)
        self._check_number("factor", 0, float("inf"), closed=True)
        self._check_number("neuron_fraction", 0, 1, closed=True)
        for name in ("false_alarm_rate", "confidence", "contamination"):
            self._check_number(name, 0, 1, closed=False)
        for name, least in (("max_neurons", 1), ("max_rows", 16), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise ValueError(f"{name} must be a whole number from {least} up, got {value!r}.")
        by_rate = self.false_alarm_rate is not None or self.confidence is not None
        if by_rate + (self.neuron_fraction is not None) + (self.contamination is not None) > 1:
            raise ValueError(
                "Choose one threshold: false_alarm_rate (with confidence), neuron_fraction "
                "or contamination."
            )
        if self.neuron_fraction is not None and self.method != "paper":
            raise ValueError('neuron_fraction is a threshold on the count; pass method="paper".')
        if self.borders == "quantile" and self.factor is not None:
            raise ValueError('factor widens borders="iqr" or "extrema"; pass one of those too.')
        if self.borders != "quantile" and self.quantile is not None:
            raise ValueError(f'borders="{self.borders}" takes factor, not quantile.')

    def with_threshold(
        self,
        false_alarm_rate: float | None = None,
        confidence: float | None = None,
        neuron_fraction: float | None = None,
        contamination: float | None = None,
    ) -> "Settings":
        """With another kind of threshold, if one is asked for. A confidence alone keeps the rate."""
        if {false_alarm_rate, confidence, neuron_fraction, contamination} == {None}:
            return self
        if confidence is not None and false_alarm_rate is None:
            false_alarm_rate = self.false_alarm_rate
        return replace(
            self, false_alarm_rate=false_alarm_rate, confidence=confidence,
            neuron_fraction=neuron_fraction, contamination=contamination,
        )  # fmt: skip

    @property
    def tail(self) -> float:
        """The share of normal values that lies past each border, before any widening."""
        if self.borders != "quantile":
            return 0.25 if self.borders == "iqr" else 0.0
        if self.quantile is not None:
            return self.quantile
        return 0.01 if self.method == "paper" else 0.001

    @property
    def widening(self) -> float:
        """The paper's t: each border moves out by this share of the interval."""
        if self.factor is not None:
            return self.factor
        return {"quantile": 0.0, "iqr": 0.9, "extrema": 0.001}[self.borders]

    def _check_choice(self, name: str, choices: tuple[str, ...]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}.")

    def _check_number(self, name: str, low: float, high: float, closed: bool) -> None:
        value = getattr(self, name)
        if value is None:
            return
        if not (
            isinstance(value, Real) and (low < float(value) < high or (closed and value == low))
        ):
            interval = f"{'[' if closed else '('}{low}, {high})"
            raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")
