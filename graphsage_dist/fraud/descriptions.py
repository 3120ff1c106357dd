"""What a feature column means to a reader: its name, its phrase, and how its stored value is decoded and formatted."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from graphsage_dist.graph.time_range import DAY_MILLISECONDS

type Decoder = Callable[[np.ndarray], float | str | None]

DURATION_UNITS = (("day", 1), ("hour", 24), ("minute", 24 * 60), ("second", 24 * 60 * 60))  # with the count per day


class Unit(Enum):
    """The unit of a decoded value."""

    COUNT = auto()
    AMOUNT = auto()
    NUMBER = auto()  # a ratio, a score, or a value of the user's column
    FRACTION = auto()
    DAYS = auto()
    DATE = auto()  # days since 1970
    TEXT = auto()  # such as a category's name; it has no typical value
    OPAQUE = auto()  # such as an embedding coordinate; the phrase has no value

    def format_value(self, value: float) -> str:
        """Return a numeric `value` as text, such as "97%" or "3 hours"."""
        match self:
            case Unit.FRACTION:
                return f"{_format_number(100 * value, significant_digits=2)}%"
            case Unit.DAYS:
                name, factor = next((unit for unit in DURATION_UNITS if value * unit[1] >= 1), DURATION_UNITS[-1])
                count = _format_number(round(value * factor, 1), significant_digits=2)
                return f"{count} {name}{'' if count == '1' else 's'}"
            case Unit.DATE:
                return str(np.datetime64(round(value * DAY_MILLISECONDS), "ms").astype("datetime64[D]"))
            case Unit.AMOUNT if 1 <= abs(value) < 100_000:
                return f"{value:,.2f}".removesuffix(".00")
            case Unit.COUNT:
                return _format_number(round(value, 1), significant_digits=2)
            case _:
                return _format_number(value, significant_digits=3)


def decode_identity(values: np.ndarray) -> float:
    return float(values[0])


def invert_signed_log(value: float) -> float:
    """Return the x for which sign(x) * log(1 + |x|) is `value`."""
    return float(np.sign(value) * np.expm1(abs(value)))


@dataclass(frozen=True, eq=False)
class FeatureDescription:
    """Describes one feature. A feature that spans several columns, such as a category, is one object for all of them.

    `phrase` is a format string with the fields `value`, and `s` and `ies` for the endings of plural nouns.
    """

    group: str  # stored in scorer.json
    name: str
    phrase: str | None  # None for a column that only adds its contribution to its topic
    unit: Unit
    topic: str  # features with the same topic are near-duplicates, and give one reason together
    missing_phrase: str | None = None
    decode: Decoder = decode_identity  # of the stored values of the feature's columns; None or NaN means missing
    bounds: tuple[float, float] = (-np.inf, np.inf)  # a decoded value that reaches one of these may have been clipped

    @classmethod
    def for_opaque_group(cls, group: str, phrase: str) -> "FeatureDescription":
        """Return the description of all columns of `group`, whose values mean nothing to a reader."""
        return cls(group, group, phrase, Unit.OPAQUE, topic=group)


def escape_braces(text: str) -> str:
    """Return the user's `text` as a literal part of a phrase."""
    return text.replace("{", "{{").replace("}", "}}")


def _format_number(value: float, significant_digits: int) -> str:
    """Return `value` without an exponent. All digits before the decimal point are kept."""
    if abs(value) >= 10 ** (significant_digits - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(value + 0.0, significant_digits, fractional=False, trim="-")  # -0.0 becomes 0.0
