"""Update stored payments and record their previous values, so that removing a load can restore them.

A changed relationship has two parallel lists: `_updated_by` has load ids, oldest first, and `_previous` has a JSON
object of the values that each load replaced. In all value dicts, `timestamp` is microseconds since 1970, and `source`
and `target` are [type, id].
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphsage_dist.database.connection import QueryFunction, quote_identifier
from graphsage_dist.database.read.lookup import MICROSECONDS_EXPRESSION, OWNERS_EXPRESSION
from graphsage_dist.database.write.nodes import delete_isolated_nodes

ENDPOINTS = ("source", "target")
CORE_VALUES = (*ENDPOINTS, "amount", "timestamp")


@dataclass
class StoredPayment:
    """A relationship in memory. `save_payments` writes what its methods changed."""

    internal_id: int
    relationship: str
    owners: list[int]  # the ids of the loads that contain it
    values: dict[str, Any]  # CORE_VALUES, and the properties that were requested
    history: list[tuple[int, dict[str, Any]]]  # a load's id, and the values that it replaced
    changes: dict[str, Any] = field(default_factory=dict)

    def update(self, load_id: int, values: dict[str, Any]) -> None:
        """Set `values`, and record the replaced ones in `history` under `load_id`.

        A value that an earlier load set is recorded even if unchanged, so that removing that load does not revert it.
        """
        recorded_names = {name for _, previous in self.history for name in previous}
        previous = {}
        for name, value in values.items():
            if not is_same_value(self.values[name], value):
                self.changes[name] = value
            if name in self.changes or name in recorded_names:
                previous[name] = self.values[name]
        if previous:
            self.history.append((load_id, previous))

    def list_replaced_versions(self) -> list[dict[str, Any]]:
        """Return the CORE_VALUES that the payment had before each correction."""
        version = {name: self.values[name] for name in CORE_VALUES}
        versions = []
        for _, previous in reversed(self.history):
            if previous.keys() & CORE_VALUES:
                version = {name: previous.get(name, value) for name, value in version.items()}
                versions.append(version)
        return versions

    def revert(self, load_ids: Collection[int]) -> None:
        """Restore the values that these loads replaced, unless a later load has set them again."""
        for index in reversed(range(len(self.history))):
            if self.history[index][0] in load_ids:
                _, previous = self.history.pop(index)
                for name, value in previous.items():
                    # If a later load also set `name`, this becomes its previous value. Otherwise it is restored.
                    destination = next((values for _, values in self.history[index:] if name in values), self.changes)
                    destination[name] = value


def is_same_value(stored: Any, value: Any) -> bool:
    """Return whether two values are equal, even if one file stored a number and another its text."""
    return stored == value or (stored is not None and str(stored) == str(value))


def read_stored_payments(
    query: QueryFunction, internal_ids: Sequence[int], names: Sequence[str]
) -> dict[int, StoredPayment]:
    """Return the payments with `internal_ids` that still exist, by internal id, with the properties `names`."""
    [(rows,)] = query(
        f"""UNWIND $ids AS i MATCH (s)-[r]->(t) WHERE id(r) = i
        RETURN collect([i, type(r), {OWNERS_EXPRESSION}, coalesce(r._updated_by, []), coalesce(r._previous, []),
            [s.type, s.id], [t.type, t.id], r.amount,
            CASE WHEN r.timestamp IS :: ZONED DATETIME THEN {MICROSECONDS_EXPRESSION} END]
            + [name IN $names | r[name]])""",
        ids=list(internal_ids),
        names=list(names),
    )
    payments = {}
    for internal_id, relationship, owners, load_ids, previous, *values in rows:
        history = list(zip(load_ids, map(json.loads, previous), strict=True))
        named_values = dict(zip((*CORE_VALUES, *names), values, strict=True))
        payments[internal_id] = StoredPayment(internal_id, relationship, owners, named_values, history)
    return payments


def save_payments(query: QueryFunction, payments: Collection[StoredPayment]) -> None:
    """Write the payments' owners, history and changed values."""
    if not payments:
        return
    properties = [
        {name: value for name, value in payment.changes.items() if name not in (*ENDPOINTS, "timestamp")}
        | {
            "_load": payment.owners[0],
            "_also": payment.owners[1:] or None,
            "_updated_by": [load_id for load_id, _ in payment.history] or None,
            "_previous": [json.dumps(previous, default=str) for _, previous in payment.history] or None,
        }
        for payment in payments
    ]
    query(
        "UNWIND range(0, size($ids) - 1) AS i MATCH ()-[r]->() WHERE id(r) = $ids[i] SET r += $properties[i]",
        ids=[payment.internal_id for payment in payments],
        properties=properties,
    )
    times = [
        [payment.internal_id, payment.changes["timestamp"]] for payment in payments if "timestamp" in payment.changes
    ]
    if times:
        query(
            """UNWIND $times AS row MATCH ()-[r]->() WHERE id(r) = row[0] SET r.timestamp = CASE WHEN row[1] IS NOT NULL
            THEN datetime.fromepoch(row[1] / 1000000, 0) + duration({microseconds: row[1] % 1000000}) END""",
            times=times,
        )
    _move_payments(query, [payment for payment in payments if payment.changes.keys() & ENDPOINTS])


def _move_payments(query: QueryFunction, payments: Sequence[StoredPayment]) -> None:
    """Apply changed endpoints. Neo4j cannot change them in place, so each relationship is replaced with a copy."""
    rows_by_edge_type = defaultdict(list)
    old_node_ids = []
    for payment in payments:
        values = payment.values | payment.changes
        source_type, source = values["source"]
        target_type, target = values["target"]
        rows_by_edge_type[source_type, payment.relationship, target_type].append([payment.internal_id, source, target])
    for (source_type, relationship, target_type), rows in rows_by_edge_type.items():
        old_node_ids += query(
            f"""UNWIND $rows AS row MATCH (old_source)-[r]->(old_target) WHERE id(r) = row[0]
            MERGE (s:{quote_identifier(source_type)} {{id: row[1]}}) ON CREATE SET s:Entity, s.type = $source_type
            MERGE (t:{quote_identifier(target_type)} {{id: row[2]}}) ON CREATE SET t:Entity, t.type = $target_type
            CREATE (s)-[copy:{quote_identifier(relationship)}]->(t) SET copy = properties(r) DELETE r
            RETURN collect(id(old_source)) + collect(id(old_target))""",
            rows=rows,
            source_type=source_type,
            target_type=target_type,
        )[0][0]
    delete_isolated_nodes(query, old_node_ids)
