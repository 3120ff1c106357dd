"""Settings that exist only on the command line. In Python they are arguments of the pipeline functions."""

from dataclasses import dataclass
from typing import Any, Literal

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.validation import check_settings


@dataclass(frozen=True)
class QueryOptions:
    """The arguments of individual commands, such as the node to query, and the output format."""

    id: str | None = declare_setting(
        None,
        "Select the node with this id in similar, drift, explain or erase. "
        "explain also accepts a transaction id, and brands a brand's name.",
    )
    type: str | None = declare_setting(
        None, "Select the node of this type, if nodes of several types have the same id."
    )
    among: str | None = declare_setting(None, "List only nodes of this type in the results of similar.")
    top: int = declare_setting(10, "List this many nearest neighbours.", at_least=1)
    brand: str | None = declare_setting(
        None, "Read each merchant's brand from this attribute. The default is `brand`, if it exists."
    )
    names: tuple[str, ...] = declare_setting((), "Give analogy the names [A,B,C], to find what is to C as B is to A.")
    pairs: tuple[tuple[str, ...], ...] = declare_setting(
        (), "Define the axis of direction by example pairs, as in [[LOW,HIGH],[LOW,HIGH]]."
    )
    params: dict[str, Any] = declare_setting(
        {}, "Pass these parameters to cypher. params.NAME=VALUE passes a string, and params={k:5} keeps types."
    )
    format: Literal["auto", "table", "csv", "json"] = declare_setting(
        "auto", "Print results as table, csv or json. auto prints a table on a terminal."
    )
    load: int | None = declare_setting(
        None,
        "Make unload remove the load with this number, which `loads` lists, instead of a file.",
        at_least=0,
        below=2**63,
    )
    keep: int | None = declare_setting(None, "Make prune keep this many of the latest runs.", at_least=1)
    output: str | None = declare_setting(
        None, "Write the table of features or score to this Parquet file, or the page of explain to this HTML file."
    )
    study: str | None = declare_setting(None, "Make promote use the fraud study with this name, which `runs` lists.")

    def __post_init__(self) -> None:
        check_settings(self, "")


@dataclass(frozen=True)
class SearchOptions:
    """The `search.*` settings: a hyperparameter search with Optuna."""

    trials: int | None = declare_setting(
        None, "With -m, let Optuna choose this many trials to maximise the validation score.", at_least=1
    )
    space: dict[str, Any] = declare_setting(
        {}, "With -m, search these settings over these ranges. The preset search=default is an example."
    )

    def __post_init__(self) -> None:
        check_settings(self, "search.")
