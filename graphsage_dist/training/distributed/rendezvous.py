"""How the training workers form their process group.

Ray Train's controller imports this module, so it avoids the slow imports of Lightning and PyG.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
from ray.train.torch import TorchConfig
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend


@dataclass
class RendezvousConfig(TorchConfig):
    """With `store_path`, workers on one machine use a file store, as torch's TCP store listens on every interface."""

    store_path: str | None = None

    @property
    def backend_cls(self) -> type:
        return _RendezvousBackend


class _RendezvousBackend(_TorchBackend):
    """Starts the process group through the config's file store, or else through Ray's default TCP store."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if not backend_config.store_path:
            worker_group.execute(_select_gloo_interface)
            super().on_start(worker_group, backend_config)
            return
        worker_group.execute(_set_torch_distributed_env_vars)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join_process_group, backend, backend_config.store_path, backend_config.timeout_s)


def _select_gloo_interface() -> None:
    """Make Gloo use Ray's network interface. By default it resolves the host name, which often gives loopback."""
    ray_address = ray.util.get_node_ip_address()
    for interface_name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_name)


def _join_process_group(backend: str, store_path: str, timeout_seconds: int) -> None:
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    store = torch.distributed.FileStore(store_path, world_size)
    timeout = timedelta(seconds=timeout_seconds)
    torch.distributed.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)
