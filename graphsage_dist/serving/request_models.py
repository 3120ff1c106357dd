"""The JSON bodies of the HTTP requests. The docstrings and descriptions appear on the OpenAPI page."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, WithJsonSchema

from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.serving.request_subgraph import ScoringQuery
from graphsage_dist.serving.value_parsing import MAX_TEXT_LENGTH, parse_amount, parse_id, parse_timestamp

MAX_REQUEST_PAYMENTS = 2000
MAX_LIST_LENGTH = 1000  # of the body of /score

BoundedText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_LENGTH)]
# value_parsing.py validates these, so that an error message has the cause that `ingest` would give.
TextOrNumber = Annotated[Any, WithJsonSchema({"type": ["string", "number"]})]
ColumnValue = Annotated[Any, WithJsonSchema({"type": ["string", "number", "boolean", "null"]})]


class StrictModel(BaseModel):
    """A JSON object without unknown fields, infinities or NaN."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PaymentModel(StrictModel):
    """A payment, or a link such as a shared device, which has no amount and no timestamp."""

    source: TextOrNumber
    target: TextOrNumber
    source_type: BoundedText = "account"
    target_type: BoundedText = "account"
    relationship: BoundedText = "PAID"
    amount: TextOrNumber | None = None
    timestamp: TextOrNumber | None = Field(None, description="A time in any format that `ingest` reads.")
    columns: dict[str, ColumnValue] = Field(
        default_factory=dict,
        description="The value of every column in features.transactions, or null if it is missing. A link needs none.",
    )

    def to_transaction(self, field_name: str) -> Transaction:
        """Return the transaction, whose columns are not parsed yet. `field_name` is its path, for error messages."""
        return Transaction(
            (self.source_type, parse_id(f"{field_name}.source", self.source)),
            self.relationship,
            (self.target_type, parse_id(f"{field_name}.target", self.target)),
            parse_amount(f"{field_name}.amount", self.amount),
            parse_timestamp(f"{field_name}.timestamp", self.timestamp),
            self.columns,
        )


class BaseRequest(StrictModel):
    """The fields that all requests have."""

    type: BoundedText | None = Field(None, description="The node's type, if the id does not determine it.")
    payments: list[PaymentModel] | None = Field(
        None,
        max_length=MAX_REQUEST_PAYMENTS,
        description="The payments since the snapshot. If this is omitted, they are read from Neo4j.",
    )

    def to_transactions(self) -> list[Transaction] | None:
        if self.payments is None:
            return None
        return [payment.to_transaction(f"payments.{index}") for index, payment in enumerate(self.payments)]


class EmbeddingRequest(BaseRequest):
    """A request for one node's embedding."""

    id: TextOrNumber


class SimilarNodesRequest(EmbeddingRequest):
    """A request for the nodes whose embeddings are nearest to one node's."""

    top: int = Field(10, ge=1, le=1000, description="The number of nodes to return.")
    among: BoundedText | None = Field(None, description="Return only nodes of this type.")


class ScoreRequest(BaseRequest):
    """A request for the fraud score of one account or one payment."""

    id: TextOrNumber | None = Field(None, description="The account, if the study's labels are on accounts.")
    payment: PaymentModel | None = Field(None, description="The payment, if the study's labels are on payments.")
    baseline: float | None = Field(None, description="Your existing score, if the study uses fraud.baseline.")

    def to_query(self) -> ScoringQuery:
        """Return the account or the payment to score. Raise InputError unless exactly one is given in full."""
        if self.id is not None and self.payment is None:
            return ScoringQuery((parse_id("id", self.id), self.type), self.to_transactions(), self.baseline)
        if self.id is None and self.payment is not None:
            payment = self.payment.to_transaction("payment")
            if payment.amount is None or payment.time is None:
                missing_field = "amount" if payment.amount is None else "timestamp"
                raise InputError(f"payment.{missing_field} is missing. Give the payment's amount and timestamp.")
            return ScoringQuery(payment, self.to_transactions(), self.baseline)
        raise InputError("Give either an account's `id`, or a `payment` with its amount and timestamp.")
