"""Settings that build successive versions of the embeddings, and that measure drift between them."""

from dataclasses import dataclass
from typing import Literal

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError
from graphsage_dist.utils.time import parse_datetime, parse_duration

DEFAULT_DURATION = "12m"


@dataclass(frozen=True)
class RefreshConfig(Section):
    """The `refresh.*` settings: how `refresh` and `backfill` build a version."""

    model: Literal["warm", "frozen", "scratch"] = declare_setting(
        "warm",
        "Continue training the previous model (warm), reuse it unchanged (frozen), or train a new one (scratch).",
    )
    window: str | None = declare_setting(
        None,
        "Build each version from this much history, in days, weeks or months: 30d, 4w or 6m. "
        f"The default is the previous run's value, or {DEFAULT_DURATION}.",
    )
    retire: str | None = declare_setting(
        None,
        "Drop the embeddings of nodes that are inactive for this long, such as 6m. "
        f"The default is the previous run's value, or {DEFAULT_DURATION}.",
    )
    every: str | None = declare_setting(
        None,
        "Expect periods of this length, such as 1w. For refresh, the default is the length of earlier periods, or 1w. "
        "For backfill, it is 1m.",
    )
    start: str | None = declare_setting(None, "Start the first period of backfill at this ISO date.")
    end: str | None = declare_setting(
        None, "Treat this ISO date or time as the end of the data. backfill uses only complete periods."
    )
    steps: int = declare_setting(100, "Train for this many steps when refresh.model=warm.", at_least=1)
    lr: float = declare_setting(1e-4, "Use this learning rate when refresh.model=warm.", at_least=1e-8)
    force: bool = declare_setting(False, "Publish the version even if a quality check fails.")

    def __post_init__(self) -> None:
        check_settings(self, "refresh.")
        for name in ("window", "retire", "every"):
            duration = getattr(self, name)
            if duration is not None:
                parse_duration(f"refresh.{name}", duration)
        parse_datetime("refresh.start", self.start)
        parse_datetime("refresh.end", self.end)

    @property
    def durations(self) -> dict[str, str]:
        """Return the durations `window` and `retire` by name, with the default for one that is not set."""
        return {"window": self.window or DEFAULT_DURATION, "retire": self.retire or DEFAULT_DURATION}


@dataclass(frozen=True)
class DriftConfig(Section):
    """The `drift.*` settings: which versions `drift` compares, and how it groups and stores the results."""

    versions: int = declare_setting(53, "Compare this many of the latest versions.", at_least=2)
    category: str | None = declare_setting(
        None, "Group nodes by this attribute. The default is `category` if it exists, or else the node type."
    )
    bad: str | None = declare_setting(
        None, "Read which nodes are known to be bad from this attribute. The default is a yes-or-no label."
    )
    between: tuple[str, ...] = declare_setting(
        (), "With id=ID, compare the versions at these two ISO dates. The default is the first and the last."
    )
    property: str | None = declare_setting(
        "drift", "Write the Neo4j properties with this name plus _score and plus _shift. null writes none."
    )

    def __post_init__(self) -> None:
        check_settings(self, "drift.")
        for date_text in self.between:
            parse_datetime("drift.between", date_text)
        if len(self.between) not in (0, 2):
            raise InputError(
                f"drift.between must be two dates, such as [2024-02-01,2024-07-01], not {list(self.between)}."
            )
