"""The flow features that the embedding model reads. The training tables hold each of them once for each relation."""

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.features.flows.names import FLOW_INPUT_NAMES


def get_flow_input_names(config: FeaturesConfig) -> tuple[str, ...]:
    """Return the names of the flow features that a model with `config` reads, in column order."""
    return FLOW_INPUT_NAMES if config.flows else ()
