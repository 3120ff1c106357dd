"""Weekly payment files, a small model, and simulated kills, for the tests of the load ledger."""

import csv
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import FeaturesConfig, ModelConfig, RefreshConfig, TrainConfig
from graphsage_dist.database.connection import Database

START_TIME = datetime(2024, 1, 1, tzinfo=UTC)
WEEK_SECONDS = 7 * 86_400


def configure_small_model(config, **features):
    return replace(
        config,
        features=FeaturesConfig(sketch_width=8, sketch_rounds=2, **features),
        model=ModelConfig(dimensions=12, behaviour_dimensions=4, hidden=8),
        train=TrainConfig(max_steps=5, batch_size=32, negatives=8),
        refresh=RefreshConfig(model="frozen"),
    )


def make_week(number, count=500, scale=1, account_count=100):
    """Return one week's payments as dictionaries. `scale` multiplies the amounts."""
    rng = np.random.default_rng(number)
    seconds = np.sort(rng.choice(WEEK_SECONDS, count, replace=False)) + number * WEEK_SECONDS
    return [
        {
            "source": f"a{rng.integers(account_count)}",
            "target": f"m{rng.integers(20)}",
            "amount": round(rng.lognormal(3, 0.5), 2) * scale,
            "timestamp": START_TIME + timedelta(seconds=int(second)),
        }
        for second in seconds
    ]


def make_weeks(numbers, **options):
    return [row for number in numbers for row in make_week(number, **options)]


def add_columns(rows, **columns):
    """Return the `rows` with further columns. Each value is a constant, or a function of the row's index."""
    return [
        row | {name: value(index) if callable(value) else value for name, value in columns.items()}
        for index, row in enumerate(rows)
    ]


def write_table(path, rows, **settings):
    """Write the `rows` as a CSV file, and return its `Table` source."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Table(str(path), **settings)


def query_value(database, expression):
    """Return an aggregate over all payments `r`. Without the LIMIT, count(r.NAME) of an unknown name counts all."""
    return database.query(f"MATCH (s)-[r]->(t) WITH s, r, t LIMIT 1000000 RETURN {expression}")[0][0]


def count_payments(database):
    return query_value(database, "count(r)")


def list_load_states(config):
    """Return the (file name, state) of each load in the ledger."""
    return [(row[-2].rpartition("/")[2], row[-1]) for row in pipeline.loads(config).rows]


class SimulatedKill(BaseException):
    """Not an Exception, so that the product's error handling cannot catch it."""


@contextmanager
def kill_after_commits(commit_count):
    """End the block after this many commits that changed the database, and let no later transaction start.

    It yields a list, which is not empty afterwards if the block was killed.
    """
    run_transaction = Database.run_transaction
    commits = []
    kills = []

    def run_until_killed(database, work):
        if len(commits) < commit_count:
            commits_before = database.commit_count
            result = run_transaction(database, work)
            if database.commit_count > commits_before:
                commits.append(work)
            if len(commits) < commit_count:
                return result
        kills.append(work)
        raise SimulatedKill

    with patch.object(Database, "run_transaction", run_until_killed), suppress(SimulatedKill):
        yield kills
