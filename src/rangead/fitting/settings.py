"""The options that every way of fitting shares."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

from rangead.format.schema import stored
from rangead.methods import Auto, Method

MethodName = Literal["auto", "paper"]
Borders = Literal["quantile", "iqr", "extrema"]
METHODS: dict[MethodName, Method] = {"auto": Auto(), "paper": Method()}
DEFAULT_RATE = 0.01
# The paper's best t for each kind of border.
WIDENINGS = {"quantile": 0.0, "iqr": 0.9, "extrema": 0.001}


class ThresholdOptions(TypedDict, total=False):
    false_alarm_rate: float | None
    confidence: float | None
    neuron_fraction: float | None
    contamination: float | None


class Options(ThresholdOptions, total=False):
    """See `rangead.fit` for the meaning of each."""

    method: MethodName
    quantile: float | None
    borders: Borders
    factor: float | None
    max_neurons: int | None
    max_rows: int | None
    seed: int


@stored("settings")
@dataclass(frozen=True)
class Settings:
    """`Options`, checked and with their defaults."""

    method_name: MethodName = "auto"
    quantile: float | None = None
    borders: Borders = "quantile"
    factor: float | None = None
    false_alarm_rate: float | None = None
    confidence: float | None = None
    neuron_fraction: float | None = None
    contamination: float | None = None
    max_neurons: int | None = None
    max_rows: int | None = None
    seed: int = 0
    localize: bool = False  # only a model's fit has this option

    def __post_init__(self) -> None:
        check_choice("method", self.method_name, MethodName)
        check_choice("borders", self.borders, Borders)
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
                "Choose one threshold: false_alarm_rate (with confidence), neuron_fraction or contamination."
            )
        if self.neuron_fraction is not None and self.method_name != "paper":
            raise ValueError('neuron_fraction is a threshold on the count; pass method="paper".')
        if self.borders == "quantile" and self.factor is not None:
            raise ValueError('factor widens borders="iqr" or "extrema"; pass one of those too.')
        if self.borders != "quantile" and self.quantile is not None:
            raise ValueError(f'borders="{self.borders}" takes factor, not quantile.')

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Settings:
        _check_names(options, Options)
        return cls(**{"method_name" if name == "method" else name: options[name] for name in options})

    def with_threshold(self, options: Mapping[str, Any]) -> Settings:
        """With another kind of threshold, if one is asked for. A confidence alone keeps the rate."""
        _check_names(options, ThresholdOptions)
        given = {name: value for name, value in options.items() if value is not None}
        if "confidence" in given:
            given.setdefault("false_alarm_rate", self.false_alarm_rate)
        return replace(self.without_threshold(), **given) if given else self

    def without_threshold(self) -> Settings:
        return replace(self, false_alarm_rate=None, confidence=None, neuron_fraction=None, contamination=None)

    @property
    def options(self) -> dict[str, Any]:
        options = asdict(self)
        del options["localize"]
        return {"method": options.pop("method_name")} | options

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def by_rate(self) -> bool:
        return self.contamination is None and self.neuron_fraction is None

    @property
    def rate(self) -> float:
        return self.false_alarm_rate or DEFAULT_RATE

    @property
    def tail(self) -> float:
        """The share of normal values that lies past each border, before any widening."""
        if self.borders != "quantile":
            return 0.25 if self.borders == "iqr" else 0.0
        return self.method.tail if self.quantile is None else self.quantile

    @property
    def widening(self) -> float:
        """The paper's t: each border moves out by this share of the interval."""
        return WIDENINGS[self.borders] if self.factor is None else self.factor

    def _check_number(self, name: str, low: float, high: float, closed: bool) -> None:
        value = getattr(self, name)
        if value is None:
            return
        if not (isinstance(value, Real) and (low < float(value) < high or (closed and value == low))):
            interval = f"{'[' if closed else '('}{low}, {high})"
            raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")


def check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}.")


def _check_names(options: Mapping[str, Any], known: Any) -> None:
    for name in options.keys() - known.__annotations__:
        raise TypeError(f"There is no option {name!r}. There are: {', '.join(known.__annotations__)}.")
