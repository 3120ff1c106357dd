"""Settings of the fraud experiment."""

from dataclasses import dataclass
from typing import Literal

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings


@dataclass(frozen=True)
class FraudConfig(Section):
    """The `fraud.*` settings: the labels, the training and test periods, and the supervised GNN."""

    label: str | None = declare_setting(
        None, "Predict this label column of accounts or payments. It is required if there are several."
    )
    unlabelled: Literal["negative", "ignored"] = declare_setting(
        "negative", "Treat a row without a label as having no fraud, or leave it out of training and testing."
    )
    known: str | None = declare_setting(None, "Read the time at which each fraud became known from this column.")
    delay_days: float | None = declare_setting(
        None, "Treat a payment's label as known this many days after the payment.", at_least=0, below=10_000
    )
    horizon_days: float = declare_setting(
        30, "Predict which accounts become known as fraudulent within this many days.", at_least=1, below=10_000
    )
    baseline: str | None = declare_setting(
        None, "Read your existing fraud score from this column, to compare with it and use it as a feature."
    )
    trusted: tuple[str, ...] = declare_setting(
        (),
        "Use these feature columns even if they seem to reveal the label.",
    )
    folds: Literal["rings", "random"] = declare_setting(
        "rings",
        "If the labels have no dates, keep connected frauds in one cross-validation fold, or assign folds at random.",
        if_not_stored="random",
    )
    model: Literal["auto", "tabular", "neighbours", "flows", "embeddings", "gnn"] = declare_setting(
        "auto", "Score with this model. auto selects it on the validation examples.", if_not_stored="gnn"
    )
    train_from: str | None = declare_setting(
        None, "Start the training period at this ISO date or time. By default a quarter of the payments precede it."
    )
    test_from: str | None = declare_setting(
        None, "Start the test period at this ISO date or time, instead of using fraud.test_share."
    )
    test_until: str | None = declare_setting(None, "End the test period and the alerts at this ISO date or time.")
    test_share: float = declare_setting(
        0.25, "Test on this fraction of the transactions, the latest ones.", at_least=0.001, below=0.75
    )
    alert_share: float = declare_setting(
        0.01, "Raise alerts for this fraction of the examples, those with the highest scores.", at_least=0, below=1
    )
    negatives: int = declare_setting(
        30_000, "Downsample the training examples without fraud to about this many.", at_least=100
    )
    num_neighbors: tuple[int, ...] = declare_setting(
        (),
        "Follow this many of the latest edges of each relation at each hop. "
        "The default is [20,4], or fewer if there are many relations or the graph is dense.",
        at_least=1,
    )
    window_days: float | None = declare_setting(
        None,
        "Sample and aggregate only transactions from this many days before each example.",
        at_least=0.001,
        below=100_000,
    )
    hub_degree: int | None = declare_setting(
        None, "Do not sample neighbours that have more than this many edges.", at_least=1
    )
    hidden: int = declare_setting(32, "Give each hidden layer of the supervised GNN this many units.", at_least=1)
    batch_size: int = declare_setting(
        128, "Train the supervised GNN on this many examples per step, a quarter of them frauds.", at_least=4
    )
    lr: float = declare_setting(5e-3, "Use this learning rate for the supervised GNN.", at_least=1e-8)
    max_steps: int = declare_setting(
        600, "Train the supervised GNN for at most this many steps. It stops early if PR-AUC stops rising.", at_least=1
    )
    focal_gamma: float = declare_setting(
        0.0, "Use this exponent in the focal loss. 0 gives the logistic loss.", at_least=0
    )
    alert_columns: tuple[str, ...] = declare_setting(
        (), "Add these node attributes and transaction columns to the alerts."
    )
    alert_known: bool = declare_setting(False, "List accounts with an undated fraud label among the alerts too.")
    live: bool = declare_setting(
        True, "Make the study's model live when it is finished. Otherwise, use `promote` to do that later."
    )
    explained: int = declare_setting(20, "Explain this many of the highest-scoring alerts.", at_least=0)
    property: str | None = declare_setting("fraud_score", "Write the scores to this Neo4j property. null writes none.")

    def __post_init__(self) -> None:
        check_settings(self, "fraud.")
