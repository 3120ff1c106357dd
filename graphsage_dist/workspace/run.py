"""A run: the directory that holds one trained model, its metrics and its embeddings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from graphsage_dist.config import ClusterConfig, Config, FeaturesConfig, ModelConfig, TrainConfig, from_json
from graphsage_dist.utils.versioned_json import read_json

# The values of `part_of` in config.json, which names the job that created a run. Any other value is a sweep's name,
# and None means the `train` or `embed` command.
PART_OF_RUN_COMMAND = "run"
PART_OF_REFRESH_PREFIX = "refresh-"


class RunFile(StrEnum):
    """The files of a run directory."""

    CONFIG = "config.json"
    CHECKPOINT = "checkpoints/last.ckpt"
    WEIGHTS = "weights.pt"  # of a GraphSAGE model
    DEEPTRAX_WEIGHTS = "weights.parquet"
    TRAINING = "training.json"
    MODEL = "model.json"
    METRICS = "metrics.json"
    EMBEDDINGS = "embeddings.parquet"
    ACTIVITY = "activity.parquet"  # only in a version, which is a run that `refresh` or `backfill` created
    ATTRIBUTES = "attributes.parquet"  # only in a version
    VERSION = "version.json"
    REPORT = "report.html"


class RunStage(StrEnum):
    """The stages that a run completes, in order. Each value is the file that records the completion.

    A stage writes that file last and atomically, and it is also uploaded last. The record is therefore never ahead of
    or behind the stage's results, which a separate status file could be after a crash.
    """

    STARTED = RunFile.CONFIG.value
    OPTIMIZED = RunFile.TRAINING.value  # the last training step is done, but the model is not evaluated yet
    TRAINED = RunFile.METRICS.value
    EMBEDDED = RunFile.EMBEDDINGS.value
    VERSIONED = RunFile.VERSION.value
    REPORTED = RunFile.REPORT.value

    def is_recorded_in(self, file_names: Collection[str]) -> bool:
        """Return whether a run with these files, such as one listed in shared storage, has completed this stage."""
        return self.value in file_names


@dataclass(frozen=True)
class RunSettings:
    """The config sections that determine a run's weights. The field names are keys of config.json."""

    seed: int
    features: FeaturesConfig
    model: ModelConfig
    train: TrainConfig
    cluster: ClusterConfig

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the sections of `config` that training needs."""
        return cls(config.seed, config.features, config.model, config.train, config.cluster)


@dataclass(frozen=True)
class Run:
    """The local directory of a run."""

    directory: Path

    @property
    def name(self) -> str:
        """The name by which the `run` setting selects this run."""
        return self.directory.name

    def get_path(self, file: RunFile) -> Path:
        """Return the local path of `file`, which need not exist."""
        return self.directory / file

    def has_completed(self, stage: RunStage) -> bool:
        """Return whether the local directory records `stage` as complete."""
        return (self.directory / stage).exists()

    def read_config(self) -> dict[str, Any]:
        """Return config.json: the `RunSettings`, `snapshot`, `part_of`, and `given_keys` (those that the user set)."""
        return read_json(self.get_path(RunFile.CONFIG))

    def read_metrics(self) -> dict[str, Any]:
        """Return metrics.json, which has the evaluation of the trained model."""
        return read_json(self.get_path(RunFile.METRICS))

    def read_snapshot_fingerprint(self) -> str:
        """Return the fingerprint of the snapshot whose nodes the run embeds."""
        return self.read_config()["snapshot"]

    def read_features_config(self) -> FeaturesConfig:
        """Return the `features` section that the run was trained with."""
        return from_json(FeaturesConfig, self.read_config()["features"])

    def read_model_config(self) -> ModelConfig:
        """Return the `model` section that the run was trained with."""
        return from_json(ModelConfig, self.read_config()["model"])


def get_ranking_score(metrics: Mapping[str, Any]) -> float | None:
    """Return the metric that ranks a sweep's trials: `score`, or `auc` for a stored trial that has no score."""
    return metrics.get("score") or metrics.get("auc")


def is_part_of_refresh(part_of: str | None) -> bool:
    """Return whether `part_of` names a `refresh` or a `backfill`."""
    return part_of is not None and part_of.startswith(PART_OF_REFRESH_PREFIX)


def is_part_of_sweep(part_of: str | None) -> bool:
    """Return whether `part_of` names a sweep."""
    return part_of not in (None, PART_OF_RUN_COMMAND) and not is_part_of_refresh(part_of)
