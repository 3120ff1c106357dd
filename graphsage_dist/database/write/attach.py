"""Apply the rows of a load that duplicate stored payments: add the load as an owner, and apply changed values.

A load is one ingested file, and a payment's owners are the loads that contain it. A correction changes a payment's
endpoints, amount or timestamp (CORE_VALUES), and an update changes any other property. An update table is a load that
has only transaction ids and updates.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.read.lookup import build_endpoint_lookups, build_id_lookups, read_all_payments
from graphsage_dist.database.write.history import (
    CORE_VALUES,
    StoredPayment,
    is_same_value,
    read_stored_payments,
    save_payments,
)
from graphsage_dist.errors import InputError
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.ingest.hashing import get_epoch_microseconds, hash_stored_ids, hash_transaction_ids
from graphsage_dist.ingest.id_duplicates import build_conflict_error
from graphsage_dist.ingest.loads import Load, RowStatus, StagedBatch
from graphsage_dist.ingest.matching import UNMATCHED, MatchKeys, match_rows

ROWS_PER_COMPARISON = 20_000
Values = dict[str, Any]  # one row, by column name


@dataclass(frozen=True)
class DuplicateRowWriter:
    """Attaches the duplicate rows of `load` to their stored payments."""

    load: Load
    allow_corrections: bool
    update_table_ids: Collection[int]  # the loads that are update tables
    invalidate_caches: Callable[[], None]  # called before a stored value changes

    def attach_batch(self, query: QueryFunction, batch: StagedBatch) -> tuple[Counter[str], np.ndarray]:
        """Write the batch's duplicates. Return the `updated` and `corrected` counts, and the unmatched row indices."""
        counts = Counter[str]()
        orphan_indices = []
        id_duplicate_indices = np.flatnonzero(np.isin(batch.statuses, [RowStatus.ID_DUPLICATE, RowStatus.CORRECTED]))
        content_duplicate_indices = np.flatnonzero(batch.statuses == RowStatus.CONTENT_DUPLICATE)
        groups = (id_duplicate_indices, self._pair_by_id), (content_duplicate_indices, self._pair_by_content)
        for indices, pair_rows in groups:
            if not len(indices):
                continue
            rows = batch.rows.take(indices)
            values = _list_row_values(rows, self.load.extra_columns.names)
            attached_payments = []
            for index, row, payment in zip(indices, values, pair_rows(query, rows, values), strict=True):
                if payment is None:
                    orphan_indices.append(index)
                    continue
                payment.owners.append(self.load.id)
                payment.update(self.load.id, self._select_values(payment, row, indices is id_duplicate_indices))
                attached_payments.append(payment)
                if payment.changes:
                    counts["corrected" if payment.changes.keys() & CORE_VALUES else "updated"] += 1
            if counts:
                self.invalidate_caches()
            save_payments(query, attached_payments)
        return counts, np.array(orphan_indices, np.int64)

    def _select_values(self, payment: StoredPayment, row: Values, is_matched_by_id: bool) -> Values:
        """Return the values of `row` to write, without empty cells and old values that an update table has replaced."""
        replaced_values = [previous for load_id, previous in payment.history if load_id in self.update_table_ids]
        selected = {}
        for name, value in row.items():
            if name in CORE_VALUES:
                is_selected = is_matched_by_id and self.allow_corrections
            else:
                is_outdated = any(is_same_value(previous.get(name), value) for previous in replaced_values)
                is_selected = value is not None and not is_outdated
            if is_selected:
                selected[name] = value
        return selected

    def _pair_by_content(
        self, query: QueryFunction, rows: pa.Table, values: Sequence[Values]
    ) -> list[StoredPayment | None]:
        """Return each row's equal payment, or None, among those of the earlier loads that this load overlaps."""

        def is_candidate(owners: Sequence[int]) -> bool:
            return self.load.id not in owners and not self.load.repeated_load_ids.isdisjoint(owners)

        return _pair_equal_rows(query, self.load, rows, MatchKeys.from_rows(rows), values, is_candidate)

    def _pair_by_id(self, query: QueryFunction, rows: pa.Table, values: Sequence[Values]) -> list[StoredPayment | None]:
        """Return each row's stored payment with the same transaction id, or None. Exact matches are paired first."""
        lookups = (
            lookup
            for key, group in iter_groups(rows, ["relationship"])
            for lookup in build_id_lookups(key["relationship"], group[TRANSACTION_ID_COLUMN])
        )
        table = read_all_payments(query, lookups)
        internal_ids = table["internal_id"].to_pylist()
        payments = read_stored_payments(query, internal_ids, self.load.extra_columns.names)
        unmatched_payments = defaultdict[int, list[StoredPayment]](list)
        for key, internal_id in zip(hash_stored_ids(table, rows).tolist(), internal_ids, strict=True):
            if self.load.id not in payments[internal_id].owners:
                unmatched_payments[key].append(payments[internal_id])
        keys = hash_transaction_ids(rows).tolist()
        matches = [_pop_equal_payment(unmatched_payments[key], row) for key, row in zip(keys, values, strict=True)]
        for index, (key, row) in enumerate(zip(keys, values, strict=True)):
            if matches[index] is None and unmatched_payments[key]:
                pop_payment = _pop_corrected_payment if self.allow_corrections else _pop_superseding_payment
                matches[index] = pop_payment(unmatched_payments[key], row, self.load.name)
        return matches


def find_changed_columns(database: Database, load: Load, stored_load_id: int) -> dict[str, bool]:
    """Return the columns in which a non-empty cell of `load` differs from its equal payment in the stored load.

    Each column name maps to whether any of the matched stored payments has a value in that column.
    """
    names = [name for name in load.extra_columns.names if name != TRANSACTION_ID_COLUMN]
    if not names:
        return {}
    changed_names = set[str]()
    stored_names = set[str]()
    for batch in load.iter_batches():
        for start in range(0, len(batch.rows), ROWS_PER_COMPARISON):
            rows = batch.rows[start : start + ROWS_PER_COMPARISON]
            values = _list_row_values(rows, load.extra_columns.names)
            keys = MatchKeys.from_rows(rows.drop_columns(load.extra_columns.names))
            matches = _pair_equal_rows(
                database.query, load, rows, keys, values, lambda owners: stored_load_id in owners
            )
            for row, payment in zip(values, matches, strict=True):
                if payment is None:
                    continue
                for name in names:
                    if payment.values[name] is not None:
                        stored_names.add(name)
                    if row[name] is not None and not is_same_value(payment.values[name], row[name]):
                        changed_names.add(name)
    return {name: name in stored_names for name in sorted(changed_names)}


def _list_row_values(rows: pa.Table, names: Sequence[str]) -> list[Values]:
    columns = rows.select(["amount", *names]).to_pydict()
    columns["timestamp"] = [None if time == NO_TIME else time for time in get_epoch_microseconds(rows).tolist()]
    for endpoint in ("source", "target"):
        columns[endpoint] = list(
            map(list, zip(rows[f"{endpoint}_type"].to_pylist(), rows[endpoint].to_pylist(), strict=True))
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _pair_equal_rows(
    query: QueryFunction,
    load: Load,
    rows: pa.Table,
    keys: MatchKeys,
    values: Sequence[Values],
    is_candidate: Callable[[Sequence[int]], bool],
) -> list[StoredPayment | None]:
    """Return each row's stored payment with equal `keys`, or None. `is_candidate` filters payments by their owners.

    Timestamps also match if they are equal at one of `load.match_resolutions` (microseconds). Among several equal
    payments, a row prefers one whose other columns match too.
    """
    names = load.extra_columns.names
    table = read_all_payments(query, build_endpoint_lookups(rows, max(load.match_resolutions, default=1) - 1))
    is_usable = np.fromiter(map(is_candidate, table["owners"].to_pylist()), bool, len(table))
    table = table.filter(is_usable & np.isin(MatchKeys.from_rows(table).key, keys.key))
    payments_by_id = read_stored_payments(query, table["internal_id"].to_pylist(), names)
    payments = [payments_by_id[internal_id] for internal_id in table["internal_id"].to_pylist()]

    def hash_properties(all_values: Sequence[Values]) -> np.ndarray:
        return np.array([hash(tuple(str(row[name]) for name in names)) for row in all_values], np.int64)

    preferences = hash_properties(values), hash_properties([payment.values for payment in payments])
    matches = match_rows(keys, MatchKeys.from_rows(table), load.match_resolutions, preferences)
    return [None if index == UNMATCHED else payments[index] for index in matches]


def _pop_equal_payment(payments: list[StoredPayment], row: Values) -> StoredPayment | None:
    for index, payment in enumerate(payments):
        if all(payment.values[name] == row[name] for name in CORE_VALUES):
            return payments.pop(index)
    return None


def _pop_superseding_payment(payments: list[StoredPayment], row: Values, file_name: str) -> StoredPayment:
    """Pop the payment that had the CORE_VALUES of `row` before a correction. Raise InputError if there is none."""
    for index, payment in enumerate(payments):
        if {name: row[name] for name in CORE_VALUES} in payment.list_replaced_versions():
            return payments.pop(index)
    raise build_conflict_error(file_name, row[TRANSACTION_ID_COLUMN], "the graph")


def _pop_corrected_payment(payments: list[StoredPayment], row: Values, file_name: str) -> StoredPayment:
    """Of `payments` with one id (such as a payment and its fee), pop the one with most CORE_VALUES equal to `row`."""
    match_counts = [sum(payment.values[name] == row[name] for name in CORE_VALUES) for payment in payments]
    if match_counts.count(max(match_counts)) > 1:
        raise InputError(
            f"{file_name} corrects the transaction id {row[TRANSACTION_ID_COLUMN]!r}, "
            f"but {len(payments)} stored payments "
            "have that id, and the row resembles several equally. Add the id's unchanged rows to the file."
        )
    return payments.pop(match_counts.index(max(match_counts)))
