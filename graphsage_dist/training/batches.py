"""The batches of one training worker, as iterables that Lightning accepts in place of a DataLoader."""

import time
from collections.abc import Generator, Iterator, Sequence
from itertools import batched, chain, groupby, islice

import torch
from lightning.pytorch import Trainer

from graphsage_dist.sampling.batch import LinkBatch
from graphsage_dist.sampling.rng import hash_random
from graphsage_dist.sampling.sampler import run_coroutines
from graphsage_dist.training.cuda_graph import StepSeeds
from graphsage_dist.training.task import BatchSampler
from graphsage_dist.utils.threads import map_with_prefetch

# Batches that are sampled together share each request to a remote graph, and use the CPU's caches better.
SAMPLING_GROUP_SIZE = 8
AVERAGING_INTERVAL_STEPS = 10  # Lightning updates the weights' moving average (EMA) after steps 1, 11, 21 and so on


class BatchLoader:
    """Yields the next `steps_per_epoch` batches in each epoch, up to `step_count` in all.

    A batch depends only on the seed, the step and the worker's rank, so every worker has equally many batches, and a
    resumed run gets the same ones as an uninterrupted run.
    """

    def __init__(
        self, source: BatchSampler, trainer: Trainer, seed: int, step_count: int, steps_per_epoch: int
    ) -> None:
        self.source = source  # Lightning would mistake an attribute named `sampler` for a DataLoader's
        self.trainer = trainer
        self.seed = seed
        self.step_count = step_count
        self.steps_per_epoch = steps_per_epoch
        self.sampled_batch_count = 0
        self.waited_seconds = 0.0
        self._batches: Generator[LinkBatch, None, None] | None = None

    def __iter__(self) -> Iterator[LinkBatch | StepSeeds]:
        if self._batches is None:
            self._batches = self._iter_batches(self.trainer.global_step)
        start_time = time.perf_counter()
        for batch in islice(self._batches, self.steps_per_epoch):
            self.waited_seconds += time.perf_counter() - start_time
            self.sampled_batch_count += 1
            yield batch
            start_time = time.perf_counter()

    def close(self) -> None:
        """Stop prefetching."""
        if self._batches:
            self._batches.close()

    def _iter_batches(self, first_step: int) -> Generator[LinkBatch, None, None]:
        """Yield the batches from `first_step` on. A thread prefetches them if the graph is not on the device."""
        keys = (self._compute_random_key(step) for step in range(first_step, self.step_count))
        key_groups = batched(keys, SAMPLING_GROUP_SIZE)
        graph = self.source.graph
        if graph.partition_count == 1 and graph.device == self.trainer.strategy.root_device:
            yield from chain.from_iterable(map(self._sample_batches, key_groups))
        else:
            yield from chain.from_iterable(map_with_prefetch(self._sample_batches, key_groups, thread_count=1))

    def _compute_random_key(self, step: int) -> int:
        """Return the key that determines all random choices of this worker's batch at `step`."""
        return hash_random(hash_random(self.seed, self.trainer.global_rank), step)

    def _sample_batches(self, keys: Sequence[int], is_validation: bool = False) -> list[LinkBatch]:
        """Return a batch for each key, on the trainer's device."""
        device = self.trainer.strategy.root_device
        batches = run_coroutines(
            [self.source.build_batch_coroutine(key, is_validation) for key in keys], self.source.graph
        )
        if self.source.graph.device == device:
            return batches
        copy_stream = torch.cuda.Stream(device)  # so that the copies overlap with the GPU's computation
        with torch.cuda.stream(copy_stream):
            batches = [batch.to(device) for batch in batches]
        copy_stream.synchronize()
        return batches


class StepSeedLoader(BatchLoader):
    """Yields random keys, grouped between EMA updates, for CUDA graph steps that sample their own batches."""

    def __iter__(self) -> Iterator[StepSeeds]:
        steps = range(self.trainer.global_step, self.step_count)[: self.steps_per_epoch]
        self.sampled_batch_count += len(steps)
        for _, grouped_steps in groupby(steps, lambda step: (step - 1) // AVERAGING_INTERVAL_STEPS):
            yield StepSeeds(self.source, [self._compute_random_key(step) for step in grouped_steps])


class ValidationBatchLoader(BatchLoader):
    """Yields the same validation batches in every epoch, and samples them only once."""

    _cached_batches: list[LinkBatch] | None = None

    def __iter__(self) -> Iterator[LinkBatch]:
        if self._cached_batches is None:
            start_time = time.perf_counter()
            keys = [self._compute_random_key(step) for step in range(self.step_count)]
            self._cached_batches = self._sample_batches(keys, is_validation=True)
            self.sampled_batch_count = self.step_count
            self.waited_seconds = time.perf_counter() - start_time
        return iter(self._cached_batches)
