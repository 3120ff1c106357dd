"""A GPU training step as one CUDA graph: sampling, forward pass, backward pass, all-reduce and Adam.

Launched one by one, the step's hundreds of small kernels would leave the GPU idle most of the time.
"""

import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from graphsage_dist.sampling.sampler import LinkSampler
from graphsage_dist.training.link_prediction import LinkPredictionModule
from graphsage_dist.training.task import BatchSampler

WARMUP_STEPS = 12  # eager steps before the capture, in which libraries choose their kernels and Adam creates its state


class StepSeeds(NamedTuple):
    """The random keys of several steps, each of which samples its own batch.

    Lightning receives them as one batch, because an iteration of its loop takes longer than a captured step.
    """

    sampler: BatchSampler
    keys: list[int]


class CudaGraphLinkPredictionModule(LinkPredictionModule):
    """Link prediction with a `CudaGraphStep`. Lightning only counts steps, validates and saves checkpoints."""

    runs_captured_step = True
    _step: "CudaGraphStep | None" = None

    def compute_training_loss(self, batch: Any) -> Tensor:
        """Run a full training step for each key of `batch`, a `StepSeeds`, and return the last step's loss."""
        if self._step is None:
            self._step = CudaGraphStep(self, batch.sampler, self.trainer.optimizers[0], self.trainer.world_size)
        for key in batch.keys[:-1]:  # the caller records the last step's loss, and Lightning counts that step
            self._epoch_loss.add(self._step(key))
            self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
        return self._step(batch.keys[-1])

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """Call only the closure, which runs `training_step`. `CudaGraphStep` updates the weights itself."""
        optimizer_closure()

    def on_train_end(self) -> None:
        """Release the CUDA graph, whose NCCL operations would prevent the process group from closing."""
        if self._step and self._step.key.is_cuda:
            torch.cuda.synchronize()
            self._step.graph.reset()
        self._step = None

    def backward(self, *_: Any, **__: Any) -> None:
        """Do nothing, because `CudaGraphStep` computes the gradients."""


class CudaGraphStep:
    """A training step whose only input is the random key of its batch. Without CUDA, it runs eagerly."""

    def __init__(
        self, module: LinkPredictionModule, sampler: LinkSampler, optimizer: torch.optim.Optimizer, world_size: int
    ) -> None:
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.optimizer = optimizer
        self.world_size = world_size
        self.key = torch.zeros((), dtype=torch.int64, device=sampler.graph.device)

        def compute_gradients(key: Tensor) -> tuple[Tensor, Tensor]:
            """Return the loss of the key's batch, and all gradients as one flat vector."""
            loss = module.compute_loss(sampler.sample_batch(key))
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return loss.detach(), torch.cat([gradient.reshape(-1) for gradient in gradients])

        self.compute_gradients: Callable[[Tensor], tuple[Tensor, Tensor]] = compute_gradients
        if module.config.compile and self.key.is_cuda and (shutil.which("gcc") or shutil.which("clang")):
            # torch 2.11 cannot compile the sampler's generators, so trace first. One trace covers forward and backward.
            self.compute_gradients = torch.no_grad()(torch.compile(make_fx(compute_gradients)(self.key), dynamic=False))
        self.call_count = 0
        self.last_loss = torch.empty(())
        if self.key.is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            self.stream = torch.cuda.Stream(self.key.device)

    def __call__(self, key: int) -> Tensor:
        """Train on the batch of `key` and return its loss, in a tensor that the next call overwrites."""
        self.key.fill_(key)
        if not self.key.is_cuda:
            return self._run_step()
        self.call_count += 1
        if self.call_count <= WARMUP_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.last_loss = self._run_step()
            torch.cuda.synchronize()
            return self.last_loss
        if self.call_count == WARMUP_STEPS + 1:  # capturing records the kernels without running them
            for group in self.optimizer.param_groups:
                group["capturable"] = True
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.last_loss = self._run_step()
        self.graph.replay()
        return self.last_loss

    def _run_step(self) -> Tensor:
        """Compute the gradients, average them over the workers, update the weights, and return the loss."""
        loss, flat_gradients = self.compute_gradients(self.key)
        if self.world_size > 1:
            torch.distributed.all_reduce(flat_gradients.div_(self.world_size))
        sizes = [parameter.numel() for parameter in self.parameters]
        for parameter, gradient in zip(self.parameters, flat_gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self.optimizer.step()
        return loss
