"""The names that a user's own loader imports are public, and keep their released spelling."""

from dataclasses import dataclass

import pyarrow as pa
import pytest

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Size
from graphsage_dist.source import TRANSACTIONS, Batches, Reading, Reject

ROW = {"source": "a", "source_type": "account", "target": "m", "target_type": "merchant", "relationship": "PAID"}


@dataclass
class ReleasedLoader:
    size = Size(nodes=10**12, transactions=10**13, relations=2)

    def transactions(self) -> Batches:
        yield pa.Table.from_pylist([ROW | {"amount": 1.5, "timestamp": 0}], schema=TRANSACTIONS), 0

    def attributes(self):
        return None

    def reading(self):
        rejected_row = Reject(file="f", row=2, column="amount", problem="not a number", content="x")
        return Reading(
            files=[("f", self.transactions())],
            attributes=None,
            labels=(),
            mapping=dict,
            rejected=[rejected_row],
            rejects=None,
            lists_nodes=False,
            overlap=False,
        )


def test_loader_with_released_names_is_read():
    summary = pipeline.inspect(ReleasedLoader())
    assert (summary["transactions"], summary["rejected"]) == (1, 1)


def test_loader_with_released_size_is_rejected_if_too_large(tmp_path):
    with pytest.raises(InputError, match="1,000,000,000,000 nodes and 10,000,000,000,000 transactions"):
        pipeline.ingest(Config(str(tmp_path)), ReleasedLoader())
