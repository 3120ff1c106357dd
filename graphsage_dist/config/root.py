"""The root of the settings, and the checks that involve more than one section."""

import re
from dataclasses import dataclass, field

from graphsage_dist.config.database import GraphConfig, Neo4jConfig, SnapshotConfig
from graphsage_dist.config.export import ExportConfig
from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.fraud import FraudConfig
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.model import FeaturesConfig, ModelConfig
from graphsage_dist.config.refresh import DriftConfig, RefreshConfig
from graphsage_dist.config.serving import ServeConfig
from graphsage_dist.config.training import ClusterConfig, TrainConfig
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError

S3_ADDRESS = r"s3://[\w.-]+(/[^?]*)?"
S3_ADVICE = "The server and its keys go in the variables AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


@dataclass(frozen=True)
class Config(Section):
    """All settings of the pipeline, except those of the data source. Each section may also be passed as a dict."""

    workspace: str = declare_setting(
        "workspace", "Keep the local Neo4j database, the snapshots and the runs in this directory."
    )
    seed: int = declare_setting(
        0, "Seed the initial weights and all random sampling in training with this number.", at_least=0, below=2**32
    )
    run: str = declare_setting(
        "latest", "Embed, publish, repeat, report on or query this run, named by its directory in runs/."
    )
    neo4j: Neo4jConfig = Neo4jConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()
    storage: str | None = declare_setting(
        None, "Also keep the snapshots and runs in this shared directory or s3://BUCKET/PREFIX."
    )
    graph: GraphConfig = GraphConfig()
    export: ExportConfig = ExportConfig()
    fraud: FraudConfig = FraudConfig()
    serve: ServeConfig = ServeConfig()
    refresh: RefreshConfig = RefreshConfig()
    drift: DriftConfig = DriftConfig()
    # The dotted keys that the command line or a preset set, even to their default. This field is not a setting.
    given_keys: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, "")
        self._check_sections_are_compatible()
        self._check_locations()

    def _check_sections_are_compatible(self) -> None:
        if self.model.behaviour_dimensions and not self.features.sketch_width:
            raise InputError(
                f"features.sketch_width=0 needs model.behaviour_dimensions=0, not {self.model.behaviour_dimensions}. "
                "The preset features=totals sets both."
            )
        trainer_count = self.cluster.trainers or 1
        if self.model.method == "deeptrax" and (trainer_count > 1 or self.cluster.partitions > 1):
            raise InputError(
                f"model=deeptrax trains in one process, but cluster.trainers is {trainer_count} and "
                f"cluster.partitions is {self.cluster.partitions}. Remove both settings."
            )
        if self.graph.nodes and not self.neo4j.uri:
            raise InputError("graph.nodes describes an existing graph, but neo4j.uri is not set. Add neo4j.uri=URI.")

    def _check_locations(self) -> None:
        # These messages omit the value, since a URL may contain credentials.
        if not self.workspace:
            raise InputError("workspace is empty. Set it to a directory.")
        if "://" in self.workspace:
            raise InputError(
                "workspace must be a directory on this machine, not a URL. For a bucket, use storage=s3://BUCKET/PREFIX."
            )
        if self.storage and "://" in self.storage and not re.fullmatch(S3_ADDRESS, self.storage):
            raise InputError(f"storage must be a directory or s3://BUCKET/PREFIX. {S3_ADVICE}")
