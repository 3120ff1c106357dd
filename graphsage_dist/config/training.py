"""Settings of the optimisation, and of the processes and devices that run it."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError


@dataclass(frozen=True)
class TrainConfig(Section):
    """The `train.*` settings: the loss, the optimiser, validation and warm starts."""

    max_steps: int | None = declare_setting(
        None,
        "Stop after at most this many optimiser steps. The default is 1,000, and more above 1M pairs of nodes.",
        at_least=1,
    )
    batch_size: int = declare_setting(512, "Train on this many positive edges per step on each trainer.", at_least=1)
    lr: float = declare_setting(3e-3, "Use this learning rate for Adam.", at_least=1e-8)
    loss: Literal["softmax", "logistic"] = declare_setting(
        "softmax", "Minimise a contrastive loss (softmax), or the GraphSAGE paper's loss (logistic)."
    )
    temperature: float = declare_setting(
        0.25, "Divide the scores in the softmax loss by this temperature.", at_least=0.001
    )
    negatives: int = declare_setting(
        256, "Share this many uniformly sampled negative nodes across a batch. 0 samples one for each edge.", at_least=0
    )
    uniform_weight: float = declare_setting(
        0.3, "Multiply the loss on the uniformly sampled negatives by this weight.", at_least=0
    )
    reconstruction_weight: float = declare_setting(
        20.0, "Multiply the loss of decoding a node's behaviour from its embedding by this weight.", at_least=0
    )
    hide_edges: bool = declare_setting(
        True, "Exclude each positive edge from its endpoints' neighbourhoods, and do not train on a node's only edge."
    )
    averaging: float = declare_setting(
        0.9, "Keep a moving average of the weights, with this decay per ten steps. 0 disables it.", at_least=0, below=1
    )
    validation_share: float = declare_setting(
        0.05, "Hold out this fraction of the transactions, the latest ones, for validation.", at_least=0, below=1
    )
    validate_every: int = declare_setting(
        100, "Validate and save a checkpoint at intervals of this many steps.", at_least=1
    )
    patience: int = declare_setting(
        3, "Stop early after this many consecutive validations without an improvement.", at_least=1
    )
    precision: Literal["auto", "float32", "bfloat16"] = declare_setting(
        "auto", "Train in float32 or bfloat16. auto uses bfloat16 if the hardware supports it."
    )
    compile: bool = declare_setting(
        False, "Compile the GPU training step before capturing it. This saves time only in long runs."
    )
    previous: str | None = declare_setting(
        None, "Rotate the embeddings into the space of this earlier run, so that they are comparable."
    )
    warm: bool = declare_setting(False, "Initialise the weights from the run that train.previous names.")

    def __post_init__(self) -> None:
        check_settings(self, "train.")
        if self.warm and not self.previous:
            raise InputError("train.warm=true needs a run to start from. Add train.previous=RUN.")
        if self.previous == "latest":
            raise InputError(
                "train.previous cannot be 'latest', because the new run becomes the latest. "
                "Give the earlier run's name, which `runs` lists."
            )


@dataclass(frozen=True)
class ClusterConfig(Section):
    """The `cluster.*` settings: where training runs, and on how many processes."""

    engine: Literal["auto", "local", "ray"] = declare_setting(
        "auto", "Train in one process (local) or on Ray (ray). auto uses Ray for several GPUs, trainers or partitions."
    )
    address: str | None = declare_setting(
        None, "Join the Ray cluster at HOST:PORT, or find one with auto. By default Ray starts on this machine."
    )
    trainers: int | None = declare_setting(
        None, "Run this many DDP training processes. The default is one per GPU, or one without a GPU.", at_least=1
    )
    partitions: int = declare_setting(
        1, "Partition the graph over this many Ray actors. With 1, each trainer memory-maps all of it.", at_least=1
    )
    device: Literal["auto", "cpu", "cuda"] = declare_setting(
        "auto", "Compute on cpu or cuda. auto uses cuda if there is a GPU."
    )
    threads: int | None = declare_setting(
        None, "Give each trainer this many CPU threads. By default the trainers divide one machine's cores.", at_least=1
    )
    retries: int = declare_setting(
        3, "Resume training up to this many times after a trainer, shard or machine fails.", at_least=0
    )
    wait_seconds: int = declare_setting(
        60, "Wait up to this many seconds for the cluster to respond or to have free resources.", at_least=1
    )

    def __post_init__(self) -> None:
        check_settings(self, "cluster.")
        if self.engine == "local" and self.is_distributed:
            raise InputError(
                "cluster=local is one process, so it cannot use cluster.address, or cluster.trainers or "
                "cluster.partitions above 1. Remove those settings, or use cluster=ray."
            )
        if self.address and not re.fullmatch(r"auto|[^/@]+:\d+", self.address):
            # The message omits the value, since a URL may contain a password.
            raise InputError(
                "cluster.address must be auto or the head node's HOST:PORT, as `ray start --address` takes it. "
                "From a machine outside the cluster, use `ray job submit`."
            )

    @property
    def existing_cluster_address(self) -> str | None:
        """Return the address of the running Ray cluster to train on, or None if there is none.

        Without `address`, a process that was submitted as a Ray job uses that job's cluster.
        """
        if self.address:
            return self.address
        is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
        if is_ray_job and self.engine != "local":
            return os.environ.get("RAY_ADDRESS", "auto")
        return None

    @property
    def is_distributed(self) -> bool:
        """Return whether the settings ask for a running cluster, several trainers or several partitions."""
        return bool(self.existing_cluster_address) or (self.trainers or 1) > 1 or self.partitions > 1

    @property
    def shard_count(self) -> int:
        """Return the number of shard actors, which is 0 if the graph is not partitioned."""
        return self.partitions if self.partitions > 1 else 0
