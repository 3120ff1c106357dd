"""Select the torch device, the floating-point type and the number of threads."""

import numba
import torch

from graphsage_dist.config import ClusterConfig, TrainConfig
from graphsage_dist.errors import InputError

CPU = torch.device("cpu")


def select_local_device(cluster: ClusterConfig) -> torch.device:
    """Return the first GPU if `cluster.device` allows it and each local trainer can have one, and else the CPU.

    Raise InputError if cluster.device=cuda, the trainers run on this machine, and it has too few GPUs.
    """
    gpu_count = torch.cuda.device_count()
    is_remote = bool(cluster.existing_cluster_address)  # the trainers then use the GPUs of an existing Ray cluster
    required_count = 1 if is_remote else cluster.trainers or 1
    has_enough_gpus = gpu_count >= required_count
    if cluster.device == "cuda" and not has_enough_gpus and not is_remote:
        raise InputError(
            f"cluster.device=cuda needs {required_count} GPUs, but torch finds {gpu_count}. Use cluster.device=cpu."
        )
    if cluster.device != "cpu" and has_enough_gpus and torch.cuda.is_available():
        return torch.device("cuda", 0)
    return CPU


def select_training_dtype(train: TrainConfig, device: torch.device) -> torch.dtype:
    """Return the dtype that `train.precision` names. "auto" means bfloat16 if `device` supports it, else float32."""
    if train.precision != "auto":
        return getattr(torch, train.precision)
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def fits_on_device(size_bytes: int, device: torch.device) -> bool:
    """Return whether `size_bytes` is under half of a GPU's free memory. It is always true for the CPU."""
    if device.type == "cpu":
        return True
    torch.cuda.empty_cache()  # the allocator's cached blocks would count as used
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return size_bytes < free_bytes / 2


def match_numba_thread_count() -> None:
    """Give Numba as many threads as torch has."""
    thread_count = torch.get_num_threads()
    if numba.get_num_threads() != thread_count:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        torch.set_num_threads(thread_count)  # both use OpenMP, and Numba resets torch's count when it starts
