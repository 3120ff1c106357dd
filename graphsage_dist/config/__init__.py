"""The settings as frozen dataclasses, with their defaults and help texts. Values are validated on construction.

Importing this package needs only the standard library. `compose` builds a `Config` from a command line with Hydra.
"""

from graphsage_dist.config.database import GraphConfig, Neo4jConfig, PaymentNode, Properties, SnapshotConfig
from graphsage_dist.config.export import ExportConfig
from graphsage_dist.config.fields import declare_setting, from_json
from graphsage_dist.config.fraud import FraudConfig
from graphsage_dist.config.model import FeaturesConfig, ModelConfig
from graphsage_dist.config.refresh import DriftConfig, RefreshConfig
from graphsage_dist.config.root import S3_ADDRESS, S3_ADVICE, Config
from graphsage_dist.config.serving import ServeConfig
from graphsage_dist.config.training import ClusterConfig, TrainConfig

__all__ = [
    "S3_ADDRESS",
    "S3_ADVICE",
    "ClusterConfig",
    "Config",
    "DriftConfig",
    "ExportConfig",
    "FeaturesConfig",
    "FraudConfig",
    "GraphConfig",
    "ModelConfig",
    "Neo4jConfig",
    "PaymentNode",
    "Properties",
    "RefreshConfig",
    "ServeConfig",
    "SnapshotConfig",
    "TrainConfig",
    "declare_setting",
    "from_json",
]
