"""The node that is being erased."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.erasure.artifacts import NODE_KEY_COLUMNS, KeyColumns

ERASED_VALUE_PLACEHOLDER = "(erased)"  # replaces an exclusive value in a list whose indices must not shift


@dataclass(frozen=True, repr=False)  # without a repr, so that no log or traceback shows the id
class ErasedNode:
    """The id and type of the node, and its exclusive values.

    An exclusive value is one that no other node has, so it identifies the node even in a file without ids.
    Such values are held as text.
    """

    id: str
    type: str
    # By attribute name: the values that only this node has.
    exclusive_attribute_values: dict[str, set[str]] = field(default_factory=dict)
    # By transaction column name: the values that only this node's transactions have.
    exclusive_column_values: dict[str, set[str]] = field(default_factory=dict)

    def match_rows(self, table: pa.Table, key_columns: KeyColumns = NODE_KEY_COLUMNS) -> np.ndarray:
        """Return a boolean mask of the rows of `table` whose `key_columns` hold this node's id and type."""
        has_id = pc.equal(table[key_columns.id_column], self.id)
        has_type = pc.equal(table[key_columns.type_column], self.type)
        return pc.and_(has_id, has_type).fill_null(False).to_numpy()

    def is_same_node(self, node_id: str | None, node_type: str) -> bool:
        return node_id == self.id and node_type == self.type

    def is_exclusive_value(self, attribute_name: str, value: str | None) -> bool:
        """Return whether only this node has `value` in the attribute `attribute_name`."""
        return value in self.exclusive_attribute_values.get(attribute_name, ())
