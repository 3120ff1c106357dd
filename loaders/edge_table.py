"""The settings of a table of transactions or links, and the conversion of its rows to `TRANSACTIONS`.

A role is the meaning of a column, such as `source` or `amount`: one of the fields of `Columns`.
"""

from dataclasses import asdict, dataclass

import pyarrow as pa

from graphsage_dist.config import declare_setting
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN, normalize_name
from graphsage_dist.source import TRANSACTIONS, Batches

from .column_mapping import ColumnSpec, has_columns, list_candidate_names
from .formats.rows import TableFile
from .merging import merge_rows
from .options import TableOptions
from .reader import TableReader
from .reserved_names import RESERVED_TRANSACTION_COLUMNS, rename_reserved_columns

REQUIRED_ROLES = ("source", "target", "amount", "timestamp")
NULLABLE_ROLES = ("amount", "timestamp")  # a table of links maps these to null


@dataclass(frozen=True)
class Columns:
    """The column for each role: a name in any case, a position such as `#1`, or a template that joins columns."""

    source: str = declare_setting(
        "source", "The column of the sender's id, in any case. '{bank}-{account}' joins columns."
    )
    target: str = declare_setting("target", "The column of the receiver's id.")
    amount: str | None = declare_setting("amount", "The column of the amount, or null for links that have none.")
    timestamp: str | None = declare_setting(
        "timestamp", "The column of the time, or null. It is UTC unless it has an offset."
    )
    source_type: str = declare_setting("source_type", "The column of the sender's node type, if there is one.")
    target_type: str = declare_setting("target_type", "The column of the receiver's node type, if there is one.")
    relationship: str = declare_setting("relationship", "The column of the relationship's name, if there is one.")
    transaction_id: str | None = declare_setting(
        TRANSACTION_ID_COLUMN, "The column that identifies a payment, if there is one."
    )


@dataclass(frozen=True)
class EdgeTable(TableOptions):
    """The settings of a table that has a transaction or a link in each row."""

    path: str | None = declare_setting(
        None, "A CSV, Parquet or Excel file, a directory or a pattern, on a disk or at s3://."
    )
    columns: Columns = Columns()
    source_type: str = declare_setting("account", "The senders' node type, if no column gives it.")
    target_type: str = declare_setting("account", "The receivers' node type, if no column gives it.")
    relationship: str = declare_setting("PAID", "The relationship's name, if no column gives it.")

    @property
    def expected_names(self) -> list[str]:
        """The column names that identify the header row."""
        names = []
        for role in (*REQUIRED_ROLES, TRANSACTION_ID_COLUMN):
            expression = getattr(self.columns, role)
            if expression:
                names += list_candidate_names(expression)
        return names

    def is_update_table(self, table_file: TableFile) -> bool:
        """Return whether the file only updates stored payments: it has a transaction id, but no `REQUIRED_ROLES`."""
        expressions = self._select_expressions(table_file)
        present_roles = {role for role, expression in expressions.items() if has_columns(table_file, expression)}
        return TRANSACTION_ID_COLUMN in present_roles and present_roles.isdisjoint(REQUIRED_ROLES)

    def is_compatible(self, table_file: TableFile) -> bool:
        """Return whether the file is an update table, or has every column that these settings require."""
        if self.is_update_table(table_file):
            return True
        return all(has_columns(table_file, expression) for expression in self._select_expressions(table_file).values())

    def build_column_specs(self, table_file: TableFile, config_key: str) -> dict[str, ColumnSpec]:
        """Return the roles to read from the file. `config_key` is the prefix of these settings in error messages."""
        expressions = self._select_expressions(table_file)
        if self.is_update_table(table_file):
            expressions = {role: text for role, text in expressions.items() if has_columns(table_file, text)}
        else:
            _check_endpoint_columns(table_file, expressions, config_key)

        specs = {}
        for role, expression in expressions.items():
            advice = f"Name it with {config_key}.columns.{role}=NAME"
            if role in NULLABLE_ROLES:
                advice += ", or null if there is none"
            specs[role] = ColumnSpec(expression, f"{advice}.")
        return specs

    def read_transactions(self, reader: TableReader) -> Batches:
        """Yield the reader's rows as `Source.transactions` does. A role without a column gets a constant value."""
        constants = {role: getattr(self, role) for role in EDGE_TYPE_COLUMNS}
        for batch in reader.parse_batches():
            row_count = len(batch.mapped_columns["source"])
            columns = {}
            for field in TRANSACTIONS:
                if field.name in batch.mapped_columns:
                    columns[field.name] = batch.mapped_columns[field.name]
                else:
                    columns[field.name] = pa.repeat(pa.scalar(constants.get(field.name), field.type), row_count)

            if TRANSACTION_ID_COLUMN in batch.mapped_columns:
                columns[TRANSACTION_ID_COLUMN] = batch.mapped_columns[TRANSACTION_ID_COLUMN]
                if self.columns.transaction_id == TRANSACTION_ID_COLUMN:
                    # A column that was detected rather than mapped is also stored under its name in the file.
                    [original_name] = reader.get_column_names(TRANSACTION_ID_COLUMN)
                    columns[original_name] = columns[TRANSACTION_ID_COLUMN]
            columns |= rename_reserved_columns(batch.property_columns, RESERVED_TRANSACTION_COLUMNS)
            yield pa.table(columns), batch.skipped_count

    def _select_expressions(self, table_file: TableFile) -> dict[str, str]:
        """Return the column name or template for each role that applies to the file.

        An optional role that has its default name applies only if the file has that column and `drop` does not list it.
        """
        expressions = {}
        for role, expression in asdict(self.columns).items():
            if expression is None:
                continue
            if role in REQUIRED_ROLES or expression != role:
                expressions[role] = expression
                continue
            name = _detect_transaction_id_column(table_file) if role == TRANSACTION_ID_COLUMN else role
            indices = table_file.find_column_indices(name)
            if indices and indices not in map(table_file.find_column_indices, self.drop):
                expressions[role] = name
        return expressions


def read_update_table(reader: TableReader) -> pa.Table:
    """Return one row for each transaction id. Rows of one id may repeat or complete each other, but not conflict."""
    tables = []
    for batch in reader.parse_batches():
        property_columns = rename_reserved_columns(batch.property_columns, RESERVED_TRANSACTION_COLUMNS)
        tables.append(pa.table(batch.mapped_columns | property_columns))
    table = pa.concat_tables(tables) if tables else pa.table({})
    if not len(table):
        return table

    location = reader.table_file.location
    key_columns = [name for name in table.schema.names if name in (TRANSACTION_ID_COLUMN, *EDGE_TYPE_COLUMNS)]
    if len(key_columns) == table.num_columns:
        raise InputError(f"{location} has transaction ids, but no column with values for those payments.")
    return merge_rows(table, key_columns, error_prefix=f"{location} gives")


def _detect_transaction_id_column(table_file: TableFile) -> str:
    """Return the file's spelling of `transaction_id`, such as "Transaction ID", or else the default name."""
    if not table_file.has_column(TRANSACTION_ID_COLUMN):
        for name in table_file.column_names:
            if normalize_name(name) == normalize_name(TRANSACTION_ID_COLUMN):
                return name
    return TRANSACTION_ID_COLUMN


def _check_endpoint_columns(table_file: TableFile, expressions: dict[str, str], config_key: str) -> None:
    """Raise `InputError` if the file has a transaction id but no source column, or source and target are one column."""
    if TRANSACTION_ID_COLUMN in expressions and not has_columns(table_file, expressions["source"]):
        advice = (
            f"Name it with {config_key}.columns.source=NAME. To correct a payment's amount or time, give its whole row."
        )
        # This raises the usual error about a missing column, with the more specific advice.
        table_file.resolve_column(list_candidate_names(expressions["source"])[-1], advice)
        return
    source_indices = table_file.find_column_indices(expressions["source"])
    if source_indices and source_indices == table_file.find_column_indices(expressions["target"]):
        raise InputError(
            f"{config_key}.columns.source and {config_key}.columns.target name the same column, "
            f"{expressions['source']!r}. Change one of them."
        )
