"""Measure the rate of `score`, including the time to read the file and to open the model and its history.

The workspace needs a live fraud model of payments. The scored file repeats the study's latest payments at later times.
The last line of the output is JSON.
"""

import argparse
import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.fraud.live_model import download_live_study
from graphsage_dist.fraud.payments import TIME_TYPE, Payments
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.utils.files import open_temporary_directory
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace


def build_later_payments(snapshot: Snapshot, row_count: int) -> pa.Table:
    """Return the latest `row_count` payments without ids or labels, shifted to begin after the snapshot's end."""
    column_names = [name for name in snapshot.columns if name not in (*snapshot.labels, "transaction_id")]
    payments = Payments.from_snapshot(snapshot, column_names)
    payments = payments.take(payments.transactions.time.argsort()[-row_count:])
    times = payments.transactions.time
    table = payments.to_table().drop_columns("time")
    for name in column_names:
        table = table.append_column(name, payments.columns[name])
    return table.append_column("timestamp", pa.array(times + np.ptp(times) + 1, TIME_TYPE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", help="a workspace with a live fraud model of payments")
    parser.add_argument("--payments", type=int, default=500_000, help="the number of payments to score")
    options = parser.parse_args()
    config = Config(options.workspace)
    study_directory = download_live_study(Workspace.from_config(config))
    snapshot = pipeline.open_snapshot(config, read_json(study_directory / "fraud.json")["snapshot"])
    with open_temporary_directory() as directory:
        pq.write_table(build_later_payments(snapshot, options.payments), directory / "payments.parquet")
        start_time = time.perf_counter()
        summary = pipeline.score(config, directory / "scores.parquet", Table(str(directory / "payments.parquet")))
        seconds = time.perf_counter() - start_time
    result = {"history": snapshot.size.transactions, "scored": summary["scored"], "seconds": round(seconds, 1)}
    print(json.dumps(result | {"payments_per_second": round(summary["scored"] / seconds)}))


if __name__ == "__main__":
    main()
