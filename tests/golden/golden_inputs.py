"""Inputs for the golden tests. They use no random numbers, so their hashes are equal on all machines."""

from pathlib import Path

import pyarrow as pa
from conftest import build_payment_table, write_test_snapshot

from graphsage_dist.config import ClusterConfig, Config, FeaturesConfig, ModelConfig, TrainConfig
from graphsage_dist.utils.files import update_symlink

CARD_COUNT, MERCHANT_COUNT, PAYMENT_COUNT = 61, 23, 1200
FEATURES = FeaturesConfig(sketch_width=8, sketch_rounds=2, attributes=("age", "segment"), transactions=("channel",))
MODEL = ModelConfig(dimensions=12, behaviour_dimensions=4, hidden=8, num_neighbors=(3, 3))
TRAIN = TrainConfig(max_steps=4, batch_size=16, negatives=8, validate_every=2, precision="float32")
VERSION_RECORD = {
    "run": "20240108-000000-aaaa",
    "previous": None,
    "model": "scratch",
    "start": "2023-01-08T00:00:00Z",
    "since": "2024-01-01T00:00:00Z",
    "end": "2024-01-08T00:00:00Z",
    "fitted_to": 1200,
    "nodes": 84,
    "idle": 3,
    "retired": 2,
    "median_cosine": 0.75,
    "gap": 0.25,
    "figures": {"transactions": 120.0},
    "problems": ["a problem"],
    "labels": ["is_fraud"],
    "backfilled": True,
    "feed_gaps": ["2023-12-25 to 2024-01-01"],
    "feed_start": "2024-01-03T00:00:00Z",
}


def build_snapshot(snapshots_directory):
    """Write 75 days of payments from cards to merchants, with two node attributes, a column and a label."""
    indices = range(PAYMENT_COUNT)
    table = build_payment_table(
        *((f"c{i % CARD_COUNT}", f"m{i * 7 % MERCHANT_COUNT}", 1 + i % 37 / 4, i / 16) for i in indices)
    )
    table = table.append_column("channel", [[("web", "shop", "phone")[i % 3] for i in indices]])
    table = table.append_column("is_fraud", [[i % 7 == 0 for i in indices]])
    card_indices = range(CARD_COUNT)
    attributes = {
        "id": [f"c{i}" for i in card_indices],
        "type": ["c"] * CARD_COUNT,
        "age": [20 + i for i in card_indices],
        "segment": [("retail", "business")[i % 2] for i in card_indices],
    }
    return write_test_snapshot(snapshots_directory, table, pa.table(attributes), include_extra_columns=True)


def build_config(workspace_directory, **sections):
    """Return the config of a tiny model that trains in this process, on one CPU thread."""
    cluster = ClusterConfig(engine="local", device="cpu", threads=1)
    defaults = {"features": FEATURES, "model": MODEL, "train": TRAIN, "cluster": cluster}
    return Config(str(workspace_directory), **(defaults | sections))


def link_latest_snapshot(config, snapshot):
    update_symlink(Path(config.workspace, "snapshots/latest"), snapshot.directory)
