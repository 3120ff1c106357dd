"""The interface between the training loop and a learning task, such as link prediction or fraud classification."""

from typing import Any, Protocol

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from graphsage_dist.config import TrainConfig
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.sampler import GraphBackend, SamplingCoroutine


class _RunningMean:
    """The mean of a sequence of losses. Keeping them in a list would fragment the heap."""

    total: Any = 0.0
    count = 0

    def add(self, loss: Tensor) -> None:
        self.total += loss.detach()
        self.count += 1

    def compute_mean(self) -> Tensor:
        return self.total / self.count


class TaskModule(LightningModule):
    """The base class of a task's LightningModule, which logs the mean training loss of each epoch.

    A subclass implements `compute_training_loss` and `saved_module`, and logs a validation `score` to maximize.
    """

    # If True, `compute_training_loss` gets random keys and runs a whole step as a CUDA graph, sampling to optimizer.
    runs_captured_step = False

    def __init__(self) -> None:
        super().__init__()
        self._epoch_loss = _RunningMean()

    @property
    def saved_module(self) -> torch.nn.Module:
        """The submodule whose state dict is saved as `weights.pt`."""
        raise NotImplementedError

    def compute_training_loss(self, batch: Any) -> Tensor:
        """Return the scalar loss of a training batch."""
        raise NotImplementedError

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        for parameter in optimizer.param_groups[0]["params"]:  # `optimizer.zero_grad` would take 1% of a step
            parameter.grad = None

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the batch loader has already moved it

    def training_step(self, batch: Any) -> Tensor:
        loss = self.compute_training_loss(batch)
        self._epoch_loss.add(loss)
        if self.trainer.is_last_batch:  # logging every step is slow
            mean_loss = self._epoch_loss.compute_mean()
            self.log("loss", mean_loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
            self._epoch_loss = _RunningMean()
        return loss


class BatchSampler(Protocol):
    """Samples a task's batches from `graph`."""

    graph: GraphBackend

    def build_batch_coroutine(self, key: int, validation: bool) -> SamplingCoroutine[Any]:
        """Return a coroutine that samples the batch for the random `key`. The batch has a `to(device)` method."""


class Task(Protocol):
    """A factory of the module and the sampler to train with. It is pickled to each Ray worker."""

    @property
    def supports_gpu_sampling(self) -> bool:
        """Whether the sampler can read a graph in GPU memory."""

    def has_validation_data(self, files: GraphFiles) -> bool:
        """Return whether there are held-out examples for validation and early stopping."""

    def build_module(self, graph: GraphBackend, train: TrainConfig) -> TaskModule:
        """Return the module to train. The caller seeds torch's global random number generator."""

    def build_sampler(self, graph: GraphBackend, train: TrainConfig) -> BatchSampler:
        """Return the sampler of the module's training and validation batches."""
