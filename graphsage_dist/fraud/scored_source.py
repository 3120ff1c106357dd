"""Read the files that `score` is given, and check them against the model."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from graphsage_dist.errors import InputError
from graphsage_dist.fraud.payments import Payments
from graphsage_dist.graph.schema import Schema
from graphsage_dist.ingest.rejects import write_rejects
from graphsage_dist.ingest.staging import stage_source
from graphsage_dist.source import Source
from graphsage_dist.utils.logging import log


def read_scored_source(
    source: Source, column_names: Sequence[str], record: dict[str, Any], schema: Schema
) -> tuple[Payments, pa.Table | None]:
    """Return the payments of `source` with the columns `column_names`, and its node attributes.

    Raise InputError if it lacks an input of the model whose fraud.json is `record`, or has no edge type of `schema`.
    """
    with stage_source(source) as staging:
        if not staging.statistics.row_count:
            first_reject = f" {staging.reading.rejected[0]}" if staging.reading.rejected else ""
            raise InputError(f"The data has no transactions to score.{first_reject}")
        input_names = [*record["settings"]["features"]["transactions"], record["settings"]["fraud"]["baseline"]]
        for name in column_names:
            if name in input_names and name not in staging.column_names:
                raise InputError(
                    f"The fraud model uses the column {name!r}, which the data lacks. Its other columns are: "
                    f"{', '.join(staging.column_names) or 'none'}. Add the column, or run `fraud` without it."
                )
        write_rejects(staging.reading)
        for table in staging.update_tables:
            log.warning("  ignoring %s, which only updates stored payments. Load it with `ingest` first.", table.name)
        payments = Payments.from_staging(staging, column_names)
    if not payments.has_edge_types(schema.edge_types).any():
        raise InputError(
            f"The fraud model never saw the data's edge type {payments.edge_types[0]}. It knows "
            f"{', '.join(map(str, schema.edge_types))}. Set data.source_type, data.target_type and data.relationship "
            "as for `ingest`."
        )
    return payments, staging.reading.attributes
