"""Keep the user's column names from colliding with the names that ingestion reserves."""

from collections.abc import Sequence

from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.source import LEDGER_PROPERTIES, TRANSACTIONS

RESERVED_TRANSACTION_COLUMNS = (*TRANSACTIONS.names, TRANSACTION_ID_COLUMN, *LEDGER_PROPERTIES)


def rename_reserved_columns[Column](columns: dict[str, Column], reserved_names: Sequence[str]) -> dict[str, Column]:
    """Return `columns` with the suffix `_column` appended to each reserved name, repeatedly until it is unique."""
    renamed_columns = {}
    for name, column in columns.items():
        new_name = name
        while new_name in reserved_names or (new_name != name and new_name in columns):
            new_name += "_column"
        renamed_columns[new_name] = column
    return renamed_columns
