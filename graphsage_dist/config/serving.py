"""Settings of the HTTP server."""

from dataclasses import dataclass

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings


@dataclass(frozen=True)
class ServeConfig(Section):
    """The `serve.*` settings: where `serve` listens, and how often it looks for new results."""

    host: str = declare_setting(
        "127.0.0.1", "Listen on this address. Any but loopback needs a token in the variable GRAPHSAGE_TOKEN."
    )
    port: int = declare_setting(8080, "Listen on this TCP port. 0 selects a free port.", at_least=0, below=65536)
    check_seconds: float = declare_setting(
        10, "Check for a newly published run or fraud study at intervals of this many seconds.", at_least=0.1
    )

    def __post_init__(self) -> None:
        check_settings(self, "serve.")
