"""The models that are being served, and the operations behind the HTTP routes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphsage_dist.config import GraphConfig
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.fraud.live_model import LiveModel, find_live_model
from graphsage_dist.graph.columns import BUILTIN_COLUMNS
from graphsage_dist.graph.schema import NodeKey, Transaction
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.serving.embedding_service import EmbeddingService
from graphsage_dist.serving.request_subgraph import (
    NodeQuery,
    NotFoundError,
    ScoringQuery,
    ScoringRequest,
    get_root_keys,
)
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run

if TYPE_CHECKING:
    from graphsage_dist.serving.fraud_scoring import FraudScoringService

# (a time for each node, column names) -> each node's transactions that are undated or after its time (all if None)
type TransactionReader = Callable[[Mapping[NodeKey, int | None], Sequence[str]], dict[NodeKey, list[Transaction]]]


class ModelService:
    """Answers requests from the workspace's published run and its latest fraud study.

    A background thread may replace either model, so a request reads `*_service` only once. The `transactions` of a
    request are those since the model's snapshot. If they are None, they come from `transaction_reader`.
    """

    def __init__(
        self, workspace: Workspace, graph_config: GraphConfig, transaction_reader: TransactionReader | None = None
    ) -> None:
        self._workspace = workspace
        self._graph_config = graph_config
        self.transaction_reader = transaction_reader
        self.embedding_service: EmbeddingService | None = None
        self.scoring_service: FraudScoringService | None = None
        self._live_model: LiveModel | None = None
        # The (workspace, storage) counters of `erase` commands when each model was loaded. A changed counter means
        # that the model may hold an erased node's data.
        self._embedding_erasure_counts = (0, 0)
        self._scoring_erasure_counts = (0, 0)

    def refresh_embedding_service(self) -> None:
        """Load the published run if it is new. After an erasure, reload it, and serve no embeddings if that fails."""
        workspace = self._workspace
        erasure_counts = workspace.erasure_guard.synchronize()
        service = self.embedding_service if erasure_counts == self._embedding_erasure_counts else None
        try:
            run_directory = workspace.resolve_link(workspace.live_link, workspace.runs)
            is_published = run_directory != workspace.live_link
            if is_published and (service is None or service.run_name != run_directory.name):
                run = Run(workspace.download_directory(run_directory))
                service = EmbeddingService(
                    run.directory, Snapshot(workspace.get_snapshot_directory(run.read_snapshot_fingerprint()))
                )
                log.info("serving the vectors of run %s", run.name)
        finally:
            self.embedding_service = service
            self._embedding_erasure_counts = erasure_counts

    def refresh_scoring_service(self) -> None:
        """Load the latest study if it is new. After an erasure, reload it, and serve no scores if that fails."""
        workspace = self._workspace
        erasure_counts = workspace.erasure_guard.synchronize()
        service = self.scoring_service if erasure_counts == self._scoring_erasure_counts else None
        try:
            live_model = find_live_model(workspace)
            if live_model and (service is None or live_model != self._live_model):
                from graphsage_dist.serving.fraud_scoring import FraudScoringService  # slow to import

                study_directory = workspace.download_directory(live_model.study_directory)
                service = FraudScoringService(study_directory, workspace, self._graph_config)
                self._live_model = live_model
                log.info("serving the scores of study %s", study_directory.name)
        finally:
            self.scoring_service = service
            self._scoring_erasure_counts = erasure_counts

    def get_embedding(
        self, node_id: str, node_type: str | None, transactions: list[Transaction] | None
    ) -> dict[str, Any]:
        """Return the response of /embedding."""
        service = self._require_embedding_service()
        vector, node_index = self._find_or_estimate_vector(service, node_id, node_type, transactions)
        return {"embedding": vector.tolist(), "estimated": node_index is None, "version": service.run_name}

    def find_similar_nodes(
        self, node_id: str, node_type: str | None, transactions: list[Transaction] | None, top: int, among: str | None
    ) -> dict[str, Any]:
        """Return the response of /similar: the `top` nearest other nodes, of the type `among` if it is given."""
        service = self._require_embedding_service()
        vector, node_index = self._find_or_estimate_vector(service, node_id, node_type, transactions)
        neighbors = service.embeddings.find_nearest(vector if node_index is None else node_index, top, among)
        return {
            "similar": [neighbor._asdict() for neighbor in neighbors],
            "estimated": node_index is None,
            "version": service.run_name,
        }

    def score_subjects(self, queries: Sequence[ScoringQuery], explain: bool = False) -> list[dict[str, Any]]:
        """Return each query's response of /score, or of /explain if `explain` is set. Raise any query's error."""
        service = self.scoring_service
        if service is None:
            raise NotFoundError("There is no fraud study to serve. Run `fraud`.")
        return service.score_subjects(self._add_transactions(service, _parse_queries(service, queries)), explain)

    def score_subject(
        self,
        subject: NodeQuery | Transaction,
        transactions: Sequence[Transaction] | None,
        baseline_score: float | None,
        explain: bool,
    ) -> dict[str, Any]:
        """Return the response of `score_subjects` for one query."""
        [response] = self.score_subjects([ScoringQuery(subject, transactions, baseline_score)], explain)
        return response

    def _require_embedding_service(self) -> EmbeddingService:
        service = self.embedding_service
        if service is None:
            raise NotFoundError("No embeddings are published. Run `publish`.")
        return service

    def _find_or_estimate_vector(
        self, service: EmbeddingService, node_id: str, node_type: str | None, transactions: list[Transaction] | None
    ) -> tuple[np.ndarray, int | None]:
        """Return the node's published vector and its index, or an estimate and None if the node is new."""
        [node_key] = service.node_lookup.resolve_keys([(node_id, node_type)], service.schema)
        [node_index] = service.node_lookup.find_indices([node_key]).tolist()
        if node_index >= 0:
            return service.embeddings.vectors[node_index], node_index
        if transactions is None:
            transactions = self._read_transactions({node_key: None}, ())[node_key]
        else:
            transactions = list(map(service.node_lookup.trim_endpoints, transactions))
        return service.estimate_embedding(node_key, transactions), None

    def _add_transactions(
        self, service: "FraudScoringService", requests: Sequence[ScoringRequest]
    ) -> Iterator[ScoringRequest]:
        """Yield `requests`. One without transactions gets its roots' since the model's snapshot, from one query."""
        subjects = [request.subject for request in requests if request.transactions is None]
        root_keys = [key for subject in subjects for key in get_root_keys(subject)]
        if root_keys:
            after_times = [
                None if index < 0 else service.latest_time for index in service.node_lookup.find_indices(root_keys)
            ]
            column_names = service.study.features.transactions
            root_transactions = self._read_transactions(dict(zip(root_keys, after_times, strict=True)), column_names)
        for request in requests:
            if request.transactions is not None:
                yield request
                continue
            first_key, *other_keys = get_root_keys(request.subject)
            # A transaction between the two roots is returned for both.
            other_transactions = [
                transaction
                for key in other_keys
                for transaction in root_transactions[key]
                if transaction.source != first_key and transaction.target != first_key
            ]
            yield request._replace(transactions=root_transactions[first_key] + other_transactions)

    def _read_transactions(
        self, after_times: Mapping[NodeKey, int | None], column_names: Sequence[str]
    ) -> dict[NodeKey, list[Transaction]]:
        if self._graph_config.nodes:
            raise InputError(
                "An existing graph (graph.nodes) is not read for each request. Give its new `payments`, or []."
            )
        if self.transaction_reader is None:
            raise Failure("This service has no connection to Neo4j. Give the node's new `payments`, or [].")
        return self.transaction_reader(after_times, [name for name in column_names if name not in BUILTIN_COLUMNS])


def _parse_queries(service: "FraudScoringService", queries: Sequence[ScoringQuery]) -> list[ScoringRequest]:
    """Return `queries` with complete node keys, and with the columns parsed for the study of `service`."""

    def parse_transaction(field_name: str, transaction: Transaction) -> Transaction:
        is_link = transaction.time is None
        columns = service.column_parser.parse_columns(f"{field_name}.columns", transaction.columns, is_link)
        return service.node_lookup.trim_endpoints(transaction._replace(columns=columns))

    for is_payment in {isinstance(query.subject, Transaction) for query in queries}:
        service.check_subject_kind(is_payment)
    account_queries = [subject for subject, _, _ in queries if not isinstance(subject, Transaction)]
    account_keys = iter(service.node_lookup.resolve_keys(account_queries, service.schema))
    requests = []
    for subject, transactions, baseline_score in queries:
        resolved = parse_transaction("payment", subject) if isinstance(subject, Transaction) else next(account_keys)
        if transactions:
            transactions = [parse_transaction(f"payments.{index}", item) for index, item in enumerate(transactions)]
        requests.append(ScoringRequest(resolved, transactions, baseline_score))
    return requests
