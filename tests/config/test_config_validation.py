"""Sections that are constructed in Python validate and convert their values."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import REPOSITORY_ROOT

from graphsage_dist.config import (
    ClusterConfig,
    Config,
    DriftConfig,
    ExportConfig,
    FeaturesConfig,
    FraudConfig,
    GraphConfig,
    ModelConfig,
    Neo4jConfig,
    Properties,
    RefreshConfig,
    ServeConfig,
    SnapshotConfig,
    TrainConfig,
)
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError


@pytest.mark.parametrize(
    ("section_class", "arguments", "message"),
    [
        (TrainConfig, {"loss": "sofmax"}, "train.loss must be 'softmax' or 'logistic', not 'sofmax'"),
        (TrainConfig, {"lr": "fast"}, "train.lr must be a number"),
        (TrainConfig, {"max_steps": 1.5}, "train.max_steps must be an integer"),
        (TrainConfig, {"hide_edges": "false"}, "train.hide_edges must be true or false"),
        (ModelConfig, {"num_neighbors": 5}, "model.num_neighbors must be a list"),
        (ModelConfig, {"num_neighbors": [5, 0]}, "model.num_neighbors must be at least 1"),
        (FeaturesConfig, {"attributes": "age"}, "features.attributes must be a list"),
        (SnapshotConfig, {"end": 2023}, "snapshot.end must be a string or None"),
        (Neo4jConfig, {"user": ("me", "hunter2")}, "neo4j.user must be a string, not this tuple"),
        (GraphConfig, {"relationships": {"PAID": Properties(amount=5)}}, "graph.relationships.PAID.amount must be"),
        (ClusterConfig, {"device": "gpu"}, "cluster.device must be"),
        (FraudConfig, {"hidden": None}, "fraud.hidden must be an integer"),
        (RefreshConfig, {"model": "cold"}, "refresh.model must be"),
        (DriftConfig, {"versions": True}, "drift.versions must be an integer"),
        (ServeConfig, {"port": "80"}, "serve.port must be an integer"),
        (ExportConfig, {"raw": 1}, "export.raw must be true or false"),
        (Config, {"train": ModelConfig()}, "train must be an instance of TrainConfig"),
        (Config, {"train": {"steps": 5}}, "There is no setting train.steps"),
    ],
)
def test_python_section_rejects_invalid_value(section_class, arguments, message):
    with pytest.raises(InputError, match=message):
        section_class(**arguments)


def test_python_values_are_converted_like_command_line_values(tmp_path):
    config = Config(tmp_path, np.int64(3), model=ModelConfig(num_neighbors=[5, 5]), train={"validate_every": 1e2})
    expected_config = compose_settings([f"workspace={tmp_path}", "seed=3", "model.num_neighbors=[5,5]"]).config
    assert repr(config) == repr(expected_config)


def test_config_imports_only_standard_library():
    subprocess.run([sys.executable, "-S", "-c", "import graphsage_dist.config"], cwd=REPOSITORY_ROOT, check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {"dimensions": 14}}, r"model\.dimensions \(14\) minus 4, not 12"),
        ({"model": {"normalize": False}}, r"needs model\.behaviour_dimensions=0, not 12"),
        ({"features": {"sketch_width": 0}}, "features=totals"),
        ({"model": {"method": "deeptrax"}, "cluster": {"partitions": 2}}, r"cluster\.partitions is 2"),
        ({"train": {"warm": True}}, r"Add train\.previous=RUN"),
        ({"graph": {"index": "other"}}, r"graph\.index='other' describes an existing graph"),
        ({"graph": {"nodes": {"Embedded": "id"}, "relationships": {"PAID": {}}}}, "'Embedded' is in more than one"),
        ({"graph": {"nodes": {"Account": ""}, "relationships": {"PAID": {}}}}, r"graph\.nodes has an empty name"),
        ({"refresh": {"window": "1y"}}, r"refresh\.window must be .* not '1y'"),
        ({"drift": {"between": ["2024-01-01"]}}, r"drift\.between must be two dates"),
    ],
)
def test_inconsistent_settings_are_rejected_with_key_and_value(arguments, message):
    with pytest.raises(InputError, match=message):
        Config(**arguments)
