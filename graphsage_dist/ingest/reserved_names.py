"""The Neo4j labels and node properties that the product owns. A source must not use these names."""

LOAD_LABEL = "GraphsageLoad"
LEDGER_LABEL = "GraphsageLedger"
UNFINISHED_LABEL = "PendingLoad"
ERASURE_LABEL = "GraphsageErasure"
UNLOADED_PROPERTY = "_unloaded"  # marks a node that lost its last relationship, and was kept for its attributes

RESERVED_TYPES = ("Entity", LOAD_LABEL, LEDGER_LABEL, UNFINISHED_LABEL, ERASURE_LABEL)
RESERVED_ATTRIBUTES = ("embedding", "embedding_version", UNLOADED_PROPERTY)
