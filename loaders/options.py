"""The settings that tables of transactions and tables of node attributes have in common."""

from dataclasses import dataclass
from typing import Literal

from graphsage_dist.config import declare_setting

from .formats.files import FileOptions


@dataclass(frozen=True, kw_only=True)
class TableOptions(FileOptions):
    """How a table's cells are parsed, and which of its unmapped columns are stored."""

    decimal: Literal["auto", "point", "comma"] = declare_setting(
        "auto", "The decimal mark of numbers: auto, point or comma."
    )
    day_first: bool | None = declare_setting(
        None, "Whether 01/02/2024 is in February, if the other dates do not show it."
    )
    drop: tuple[str, ...] = declare_setting(
        (), "Unmapped columns to leave out of Neo4j, in this load and all later ones."
    )
    keep: tuple[str, ...] = declare_setting((), "Columns to store again, although an earlier load dropped them.")


class InheritedName(str):
    """An item of `drop` or `labels` that comes from an earlier load or a preset, and so need not match a column."""
