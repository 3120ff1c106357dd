"""Synthetic card payments with frauds that only the graph reveals, and settings for a fast experiment on them."""

import numpy as np
from conftest import build_payment_table

from graphsage_dist.config import Config, FeaturesConfig, FraudConfig, TrainConfig
from graphsage_dist.fraud.experiment import FraudExperiment
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

FAST_FRAUD_CONFIG = FraudConfig(
    delay_days=3,
    num_neighbors=(10, 2),
    max_steps=50,
    batch_size=64,
    explained=5,
    train_from="1970-01-16",
    test_from="1970-02-20",
)
MERCHANT_ID_PREFIX = 'm"</svg><script>\\u0022 '  # it needs escaping in HTML and in Cypher
CARD_COUNT = 300
MERCHANT_COUNT = 60
COMPROMISE_DAYS = 14


def generate_card_payments(seed=0, count=4000):
    """Return 70 days of payments. Those to a compromised merchant are frauds, which no column of theirs reveals."""
    rng = np.random.default_rng(seed)
    cards = rng.integers(CARD_COUNT, size=count)
    merchants = rng.integers(MERCHANT_COUNT, size=count)
    days = np.sort(rng.uniform(0, 70, count))
    amounts = rng.lognormal(3, 1, count).round(2)
    card_ids = [f"c{card}" for card in cards]
    merchant_ids = [f"{MERCHANT_ID_PREFIX}{merchant}" for merchant in merchants]
    table = build_payment_table(*zip(card_ids, merchant_ids, amounts, days, strict=True))
    # The same merchants are compromised at the same times for every seed.
    compromise_days = np.random.default_rng(0).uniform(-COMPROMISE_DAYS, 140, MERCHANT_COUNT)[merchants]
    return table.append_column("is_fraud", [(days > compromise_days) & (days < compromise_days + COMPROMISE_DAYS)])


def build_fast_config(workspace_directory, fraud_config=FAST_FRAUD_CONFIG):
    """Return a config that trains small embeddings in a few steps."""
    features = FeaturesConfig(sketch_width=8, sketch_rounds=2)
    train = TrainConfig(max_steps=10, batch_size=32, negatives=8)
    return Config(str(workspace_directory), features=features, train=train, fraud=fraud_config)


def replace_column(table, name, values):
    """Return `table` with `values` in its column `name`."""
    return table.set_column(table.schema.get_field_index(name), name, [values])


def create_experiment(snapshot, config) -> FraudExperiment:
    return FraudExperiment(snapshot, config.fraud, RunSettings.from_config(config))


def run_experiment(experiment: FraudExperiment, config, study_directory=None):
    """Run `experiment` in the workspace of `config`, and return the content of its fraud.json."""
    workspace = Workspace.from_config(config)
    return experiment.run(study_directory or workspace.fraud / experiment.name, workspace, config.graph)
