"""Write one version's embeddings to the graph's nodes, and build their vector index. A version is a run's name.

The index is dropped first and built last. So it exists only while every vector has one version, and a search through
it fails rather than mixing two. Nodes that have the version already are skipped, which resumes an interrupted write.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.mapping import ExistingGraphMapping, GraphMapping
from graphsage_dist.database.metadata import GraphMetadata
from graphsage_dist.database.read.scan import GraphChangedError, IdChunk, read_nodes, scan_chunks
from graphsage_dist.database.write.scores import list_drift_properties
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.ingest.reserved_names import UNFINISHED_LABEL
from graphsage_dist.utils.logging import create_progress_bar, log
from graphsage_dist.utils.threads import map_with_prefetch

VECTOR_ELEMENTS_PER_BATCH = 320_000
REMOVAL_BATCH_ROWS = 50_000
CONNECTION_COUNT = 2
# A node's state: it has no embedding, this version's, another version's, or user data that a publish would overwrite.
ABSENT, CURRENT, OUTDATED, CONFLICTING = range(4)
# At 32 dimensions quantisation costs recall and builds no faster.
INDEX_OPTIONS = """OPTIONS {indexConfig: {
    `vector.dimensions`: $dimensions, `vector.similarity_function`: 'cosine', `vector.quantization.enabled`: false,
    `vector.hnsw.m`: 12, `vector.hnsw.ef_construction`: 50}}"""


def precreate_publish_tokens(database: Database) -> None:
    """Create the property keys (Neo4j's tokens) that a publish uses, partly by creating and dropping a dummy index.

    Neo4j commits each new key separately, which `ReadCache` would later mistake for a write by another client.
    """
    if "embedding_version" not in GraphMetadata.read(database).property_names:
        database.query(
            f"CREATE VECTOR INDEX embedding_trial IF NOT EXISTS FOR (n:{UNFINISHED_LABEL}) "
            f"ON n.embedding {INDEX_OPTIONS}",
            dimensions=2,
        )
        database.query("DROP INDEX embedding_trial IF EXISTS")
        database.query("CALL db.createProperty('embedding_version')")


class EmbeddingPublisher:
    """Publishes one version. The constructor only reads and validates the graph, and `write` changes it.

    `check_lock` raises Failure once the publish lock is lost. `node_count` counts the nodes that get an embedding.
    """

    def __init__(
        self,
        database: Database,
        mapping: GraphMapping,
        embeddings: Embeddings,
        version: str,
        check_lock: Callable[[], Any],
    ) -> None:
        self._database = database
        self._mapping = mapping
        self._embeddings = embeddings
        self._version = version
        self._check_lock = check_lock
        self._vector_property, self._version_property = (
            f"n.{quote_identifier(name)}" for name in mapping.embedding_properties
        )
        self._check_index_name()

        # "internal" is Neo4j's id(n), "state" is a constant such as ABSENT, and "row" is an index in `embeddings`.
        chunks = scan_chunks(database, "nodes", self._read_states)
        vector_rows = embeddings.nodes.append_column("row", pa.array(np.arange(len(embeddings.nodes))))
        nodes = pa.concat_tables(chunks).join(vector_rows, ["type", "id"]).sort_by("internal") if chunks else None
        if nodes is None or nodes["row"].null_count == len(nodes):
            raise InputError(f"No node of run {version} is in this database. Check workspace, neo4j.uri and graph.")
        states = nodes["state"].to_numpy()
        is_conflicting = states == CONFLICTING
        if is_conflicting.any():
            node_id = nodes["id"][int(is_conflicting.argmax())].as_py()
            raise InputError(mapping.conflict_message.format(node_id))

        is_in_run = nodes["row"].is_valid().to_numpy()
        self.node_count = int(is_in_run.sum())
        self._nodes_to_write = nodes.filter(is_in_run & (states != CURRENT))
        self._nodes_to_clear = nodes.filter(~is_in_run & (states == OUTDATED))
        self._internal_ids = nodes.select(["internal"])

    def write(self) -> None:
        """Write this version's embeddings, remove all others, and wait until the index is online."""
        self._check_lock()
        self._remove_drift_scores()
        if len(self._nodes_to_write) or len(self._nodes_to_clear):
            self._drop_index()
        dimensions = self._embeddings.vectors.shape[1]
        batches = self._nodes_to_write.to_batches(VECTOR_ELEMENTS_PER_BATCH // dimensions)
        current_count = self.node_count - len(self._nodes_to_write)
        with create_progress_bar("publish", self.node_count, "nodes", current_count) as progress:
            for written_count in map_with_prefetch(self._write_vectors, batches, CONNECTION_COUNT):
                self._check_lock()
                progress.update(written_count)
        self._remove_outdated_vectors()
        self._create_index(dimensions)
        self._wait_for_index()
        self._check_lock()

    def _check_index_name(self) -> None:
        mapping = self._mapping
        for index_type, labels, properties in self._read_index_fields("type, labelsOrTypes, properties"):
            if (index_type, labels, properties) != ("VECTOR", [mapping.embedding_label], [mapping.embedding_property]):
                advice = "Set graph.index=NAME" if isinstance(mapping, ExistingGraphMapping) else "Rename it"
                raise InputError(
                    f"The database has an index of its own named {mapping.index_name!r}, on {labels}. {advice}."
                )

    def _remove_outdated_vectors(self) -> None:
        for rows in self._nodes_to_clear.to_batches(REMOVAL_BATCH_ROWS):
            self._database.query(
                f"""MATCH (n) WHERE id(n) IN $internal AND NOT ({self._mapping.conflict_filter})
                REMOVE {self._vector_property}, {self._version_property}{self._mapping.embedding_label_clause}""",
                internal=rows["internal"].to_pylist(),
            )
        if cleared_count := len(self._nodes_to_clear):
            log.info("  %s nodes are not in this run, and lost their older vector", f"{cleared_count:,}")

    def _remove_drift_scores(self) -> None:
        """Remove the drift scores of every other version, so that those in the graph describe the live vectors."""
        if not (names := list_drift_properties(self._database)):
            return
        is_outdated = " OR ".join(f"n.{quote_identifier(f'{name}_version')} <> $version" for name in names)
        properties = ", ".join(f"n.{quote_identifier(name + suffix)}" for name in names for suffix in ("", "_version"))
        node_count = 0
        for batch in self._internal_ids.to_batches(REMOVAL_BATCH_ROWS):
            node_count += self._database.query(
                f"MATCH (n) WHERE id(n) IN $internal AND ({is_outdated}) REMOVE {properties} RETURN count(n)",
                internal=batch["internal"].to_numpy().tolist(),
                version=self._version,
            )[0][0]
            self._check_lock()
        if node_count:
            log.info("  removed another version's drift scores from %s nodes. Run `drift` again.", f"{node_count:,}")

    def _read_states(self, chunk: IdChunk) -> tuple[pa.Table, int]:
        """Return the chunk's publishable nodes (internal, id, type, state), and its total node count."""
        mapping = self._mapping
        state = f"""CASE WHEN {self._version_property} = $version AND {self._vector_property} IS NOT NULL THEN {CURRENT}
            WHEN {mapping.conflict_filter} THEN {CONFLICTING}
            WHEN {self._version_property} IS NOT NULL THEN {OUTDATED} ELSE {ABSENT} END"""
        table, states, node_count = read_nodes(
            self._database, mapping, mapping.publish_filter, chunk, state, version=self._version
        )
        return table.append_column("state", pa.array(states, pa.int8())), node_count

    def _write_vectors(self, rows: pa.RecordBatch) -> int:
        """Return the number of nodes written. Internal ids are reused after a delete, so each `id` is checked too."""
        [(written_count,)] = self._database.query(
            f"""UNWIND range(0, size($internal) - 1) AS i MATCH (n) WHERE id(n) = $internal[i]
            WITH n, i WHERE {self._mapping.node_id} = $ids[i]
            SET {self._version_property} = $version{self._mapping.embedding_label_clause}
            WITH n, i CALL db.create.setNodeVectorProperty(n, $property, $vectors[i]) RETURN count(n)""",
            property=self._mapping.embedding_property,
            internal=rows["internal"].to_numpy().tolist(),
            ids=rows["id"].to_pylist(),
            vectors=self._embeddings.vectors[rows["row"].to_numpy()].tolist(),
            version=self._version,
        )
        if written_count != len(rows):
            raise GraphChangedError
        return written_count

    def _create_index(self, dimensions: int) -> None:
        pattern = f"(n:{quote_identifier(self._mapping.embedding_label)})"
        other_version_query = f"MATCH {pattern} WHERE {self._version_property} <> $v RETURN 1 LIMIT 1"
        if self._database.query(other_version_query, v=self._version):
            raise Failure("Another version was written at the same time, so there is no index. Publish again.")
        self._check_lock()
        name = quote_identifier(self._mapping.index_name)
        self._database.query(
            f"CREATE VECTOR INDEX {name} IF NOT EXISTS FOR {pattern} ON {self._vector_property} {INDEX_OPTIONS}",
            dimensions=dimensions,
        )

    def _drop_index(self) -> None:
        self._database.query(f"DROP INDEX {quote_identifier(self._mapping.index_name)} IF EXISTS")

    def _read_index_fields(self, fields: str) -> list[Any]:
        """Return one record with these columns of SHOW INDEXES, or none if the index does not exist."""
        text = f"SHOW INDEXES YIELD name, {fields} WHERE name = $name RETURN {fields}"
        return self._database.query(text, name=self._mapping.index_name)

    def _wait_for_index(self) -> None:
        with create_progress_bar("index", 100, "%") as progress:
            while True:
                records = self._read_index_fields("state, populationPercent")
                state = records[0]["state"] if records else None
                if state != "POPULATING":
                    break
                progress.update(int(records[0]["populationPercent"]) - progress.n)
                time.sleep(0.2)
        if state != "ONLINE":
            self._drop_index()
            raise Failure(
                "Neo4j could not build the vector index. Check its disk and its debug.log, then publish again."
            )
