"""Settings of the export to NVIDIA's Financial Fraud Training layout."""

from dataclasses import dataclass

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings
from graphsage_dist.utils.time import parse_datetime


@dataclass(frozen=True)
class ExportConfig(Section):
    """The `export.*` settings: which snapshot `export` writes, where, and how it is split."""

    to: str | None = declare_setting(None, "Write NVIDIA's layout to this new directory.")
    snapshot: str = declare_setting("latest", "Export this snapshot, named by its directory in snapshots/.")
    test_share: float = declare_setting(
        0.2, "Write this fraction of the transactions, the latest ones, to test_gnn/.", at_least=0, below=1
    )
    test_from: str | None = declare_setting(
        None, "Start test_gnn/ at this ISO date or time, instead of using export.test_share."
    )
    label: str | None = declare_setting(None, "Export this label column. It is required if there are several.")
    labelled: str | None = declare_setting(
        None, "Export the label of this edge type. It is required if several edge types have the label."
    )
    raw: bool = declare_setting(
        False, "Write numeric columns unscaled, and add no aggregate features, amounts or timestamps."
    )

    def __post_init__(self) -> None:
        check_settings(self, "export.")
        parse_datetime("export.test_from", self.test_from)
