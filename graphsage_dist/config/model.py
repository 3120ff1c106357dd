"""Settings of the input features and of the embedding model."""

import re
import sys
from dataclasses import dataclass
from typing import Any, Literal

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError

PYG_CONVOLUTION_MODULE = re.compile(r"torch_geometric\.nn(\.conv(\.\w+)?)?")
MIN_STRUCTURAL_DIMENSIONS = 4


@dataclass(frozen=True)
class FeaturesConfig(Section):
    """The `features.*` settings: the model's inputs for each node."""

    sketch_width: int = declare_setting(
        64,
        "Give the sketch, a positional encoding of each node, this many columns. 0 disables it.",
        at_least=0,
        below=1025,
    )
    sketch_rounds: int = declare_setting(24, "Smooth the sketch over neighbours for this many rounds.", at_least=1)
    attributes: tuple[str, ...] = declare_setting(
        (), "Use these node attributes as features, such as [age,segment]. [*] selects all."
    )
    transactions: tuple[str, ...] = declare_setting(
        (), "Use each node's means of these transaction properties as features. [*] selects all."
    )
    flows: bool = declare_setting(
        True, "Use money-flow and motif features, such as pass-through and cycles.", if_not_stored=False
    )

    def __post_init__(self) -> None:
        check_settings(self, "features.")


@dataclass(frozen=True)
class ModelConfig(Section):
    """The `model.*` settings: the architecture of GraphSAGE or DeepTrax."""

    method: Literal["sage", "deeptrax"] = declare_setting(
        "sage", "Train GraphSAGE (sage), or skip-gram on random walks (deeptrax)."
    )
    dimensions: int = declare_setting(32, "Give each embedding this many dimensions.", at_least=4, below=4097)
    behaviour_dimensions: int = declare_setting(
        12,
        "Reserve this many of the dimensions for a node's behaviour. With 0, GraphSAGE reads the aggregate features.",
        at_least=0,
    )
    behaviour_share: float = declare_setting(
        0.15, "Give behaviour this fraction of the weight in a cosine similarity.", at_least=0.001, below=1
    )
    local_share: float | None = declare_setting(
        None,
        "Give the local sketch this fraction of the structural part. By default it is selected on the held-out pairs.",
        at_least=0,
        below=1,
        if_not_stored=0.0,
    )
    activity_share: float = declare_setting(
        0.35,
        "Give recent activity up to this fraction of the weight, for node types that pay their own type.",
        at_least=0,
        below=1,
        if_not_stored=0.0,
    )
    type_share: float = declare_setting(
        0.15,
        "Give the node type this fraction of the weight in a cosine similarity, if there are two types.",
        at_least=0,
        below=1,
    )
    type_encoding: Literal["spread", "circle"] = declare_setting(
        "spread",
        "Keep any number of types as far apart as two (spread), or use type_share and at most 2 dimensions (circle).",
        if_not_stored="circle",
    )
    hidden: int = declare_setting(128, "Give each hidden layer this many units.", at_least=1)
    num_neighbors: tuple[int, ...] = declare_setting(
        (10, 10), "Sample this many neighbours at each hop, nearest hop first. Each hop adds one layer.", at_least=1
    )
    exact_outer_hop: bool = declare_setting(
        True, "With the mean aggregator, average all neighbours at the last hop instead of a sample."
    )
    aggregator: Literal["mean", "sum", "max", "min"] = declare_setting(
        "mean", "Aggregate neighbours in SAGEConv by mean, sum, max or min."
    )
    conv: dict[str, Any] = declare_setting(
        {}, "Replace SAGEConv by the PyG convolution in `_target_`. Other keys are its arguments."
    )
    dropout: float = declare_setting(
        0.5, "Drop this fraction of GraphSAGE's inputs during training.", at_least=0, below=1
    )
    normalize: bool = declare_setting(
        True, "Train on unit-length vectors. Stored embeddings have unit length either way."
    )
    window_days: float = declare_setting(
        7.0, "In DeepTrax, link two merchants if one account pays both within this many days.", at_least=0, below=10_000
    )
    walks: int = declare_setting(
        20, "In DeepTrax, start this many random walks at each node. A small graph gets more.", at_least=1
    )
    walk_length: int = declare_setting(10, "In DeepTrax, visit this many nodes in each walk.", at_least=2, below=1000)
    context: int = declare_setting(
        3, "In DeepTrax, pair nodes that are at most this many steps apart in a walk.", at_least=1, below=1000
    )
    brand: str | None = declare_setting(
        None, "In DeepTrax, give one embedding to all nodes with the same value of this attribute."
    )

    def __post_init__(self) -> None:
        check_settings(self, "model.")
        max_behaviour_dimensions = self.dimensions - MIN_STRUCTURAL_DIMENSIONS
        if self.behaviour_dimensions == 1 or self.behaviour_dimensions > max_behaviour_dimensions:
            raise InputError(
                f"model.behaviour_dimensions must be 0, or from 2 to model.dimensions ({self.dimensions}) "
                f"minus {MIN_STRUCTURAL_DIMENSIONS}, not {self.behaviour_dimensions}."
            )
        if self.behaviour_dimensions and not self.normalize:
            raise InputError(
                f"model.normalize=false needs model.behaviour_dimensions=0, not {self.behaviour_dimensions}."
            )
        if not self.num_neighbors:
            raise InputError("model.num_neighbors is empty. Give at least one hop, such as [20].")
        if self.conv and "_target_" not in self.conv:
            raise InputError(
                f"model.conv has the arguments {list(self.conv)}, but no class. "
                "Add one, such as model.conv._target_=torch_geometric.nn.GATConv."
            )

    def check_convolution_is_trusted(self, given: "ModelConfig") -> None:
        """Raise InputError if this config, read from a run's files, names a convolution that is unsafe to import.

        Importing a module runs its code. A convolution is safe if it is PyG's, if it is already imported, or if
        `given`, the user's own config, names it too.
        """
        if not self.conv:
            return
        target = str(self.conv["_target_"])
        if target == given.conv.get("_target_"):
            return
        module_name, _, class_name = target.replace(":", ".").rpartition(".")
        if _is_class_imported(module_name, class_name) or PYG_CONVOLUTION_MODULE.fullmatch(module_name):
            return
        raise InputError(
            f"This run's convolution is {target!r}, and importing it would run its code. "
            "If you trust it, give the model settings that it was trained with, such as model.conv._target_."
        )

    @property
    def uses_plain_mean(self) -> bool:
        """Whether the convolution is SAGEConv with the mean aggregator."""
        return self.aggregator == "mean" and not self.conv

    @property
    def precomputes_outer_hop(self) -> bool:
        """Whether the neighbour means of the last hop are precomputed as part of each node's input row."""
        return self.uses_plain_mean and self.exact_outer_hop


def _is_class_imported(module_name: str, class_name: str) -> bool:
    if module_name not in sys.modules:
        return False
    # Unlike getattr, vars does not call a module's __getattr__, which may import other modules.
    return isinstance(vars(sys.modules[module_name]).get(class_name), type)
