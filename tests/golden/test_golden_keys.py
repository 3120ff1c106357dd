"""Fingerprints, cache keys, resume keys and load ids, which let a new release reuse an existing workspace."""

import json
from collections import namedtuple
from dataclasses import make_dataclass, replace
from enum import StrEnum

import numpy as np
import pytest
import torch
from golden_inputs import FEATURES, MODEL, TRAIN, build_snapshot
from golden_values import assert_matches_expected, list_file_names, read_json_file
from graphsage_dist.loaders.table import Table

from graphsage_dist.config import FraudConfig
from graphsage_dist.database.mapping import TransactionProjection
from graphsage_dist.features.node_features import build_training_tables
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.ingest.identity import assign_load_id
from graphsage_dist.ingest.staging import stage_source
from graphsage_dist.sweeps.space import Space
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.time import Period

INPUT_WIDTH = AGGREGATE_FEATURE_COUNT + 10  # the aggregates, and the columns that encode the age and the channel
SCALING_RECORD = {
    "attributes": [{"name": "age", "kind": "skewed", "categories": [], "low": 20.5, "high": 79.5}],
    "means": [[0.5] * INPUT_WIDTH] * 2,
    "deviations": [[2.0] * INPUT_WIDTH] * 2,
    "transactions": [
        {"name": "channel", "kind": "category", "categories": ["phone", "shop", "web"], "low": None, "high": None}
    ],
}


def test_snapshot_has_the_recorded_fingerprint_manifest_and_file_names(tmp_path):
    directory = build_snapshot(tmp_path).directory
    manifest_text = (directory / "manifest.json").read_text()
    assert_matches_expected(
        "snapshot",
        {
            "directory": directory.name,
            "manifest": json.dumps(json.loads(manifest_text)),
            "files": list_file_names(directory),
        },
    )


def test_view_and_feature_caches_have_the_recorded_paths(tmp_path):
    snapshot = build_snapshot(tmp_path)
    view = SnapshotView(snapshot, 10 * 86_400_000)
    features = replace(FEATURES, flows=False)  # like the model of SCALING_RECORD
    build_training_tables(view, features, MODEL, FeatureScaler.from_json(SCALING_RECORD), torch.float32)
    assert_matches_expected(
        "views",
        {
            "view_without_cutoff": SnapshotView(snapshot).directory.name,
            "view_with_cutoff": view.directory.name,
            "files": list_file_names(view.directory, "**/*"),
            "topology": read_json_file(view.directory / "topology.json"),
        },
    )


def test_each_argument_type_has_the_recorded_cache_key():
    window = Period(1_672_531_200_000, 1_704_067_200_000)
    scaling = FeatureScaler.from_json(SCALING_RECORD)
    sweep_space = Space.of(["train.lr=tag(log,interval(0.001,0.1))", "model.hidden=8,16"])
    arguments_by_name = {
        "refresh": ("0123456789abcdef", window, 1_703_462_400_000, None, "warm", 0, FEATURES, MODEL, TRAIN, "12m"),
        "sweep_with_interval": (0, FEATURES, MODEL, TRAIN, None, sweep_space.axes),
        "fraud_study_with_folds": (2, "0123456789abcdef", FraudConfig(), np.arange(3, dtype=np.int8).tobytes()),
        "fraud_events": (2, 0, (scaling, scaling), [0, 2], "is_fraud", None, 3.0),
        "node_read_cache": ("n.id", ("id", "type"), ()),
        "transaction_read_cache": (
            TransactionProjection("transactions", "WITH r, 'PAID' AS name"),
            ["Account"],
            ["channel"],
        ),
        "jars": ([["org/neo4j/neo4j.jar", "0123"]],),
        "node_drift": ({"id": 'O\'Brien "é"\n', "overlap": 1e-5, "nearest": [("a", float("nan"))], "sides": {}},),
        "numpy_scalars": (np.int64(3), np.float64(0.5), np.bool_(True), np.str_("a"), torch.bfloat16),
        "no_arguments": (),
    }
    assert_matches_expected(
        "cache_keys", {name: compute_cache_key(*arguments) for name, arguments in arguments_by_name.items()}
    )


@pytest.mark.parametrize(
    "value",
    [make_dataclass("Point", ["x"])(1), namedtuple("Point", ["x"])(1), StrEnum("Color", ["red"]).red, {1}, np.zeros(3)],
    ids=["dataclass", "named tuple", "enum", "set", "array"],
)
def test_cache_key_rejects_a_type_without_a_declared_form(value):
    with pytest.raises(TypeError, match="has no to_key"):
        compute_cache_key("name", {"nested": [value]})


def test_load_has_the_recorded_id_and_hashes(tmp_path):
    path = tmp_path / "payments.csv"
    path.write_text(
        "source,target,amount,timestamp,transaction_id,channel\n"
        "a1,m1,3.20,2025-03-04T10:00:00,t1,web\n"
        "a2,Crêperie,15.75,2025-04-01T11:30:00,t2,shop\n",
        "utf-8",
    )
    with stage_source(Table(str(path))) as staging:
        [load] = staging.loads
        hashes = {
            "id": load.id,
            "payments_hash": load.payments_hash,
            "content_hash": load.content_hash,
            "plan_hash": load.plan_hash,
        }
        assign_load_id(load, [], {load.id})
        assert_matches_expected(
            "load", hashes | {"id_after_collision": load.id, "settings": staging.reading.settings[load.name]}
        )
