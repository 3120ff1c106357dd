"""Save and load files of tensors, such as weights and checkpoints."""

import io
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from graphsage_dist.errors import InputError
from graphsage_dist.utils.files import atomic_write


def save_tensors(state: Any, path: Path) -> None:
    """Write `state` to `path` atomically, in torch's format."""
    buffer = io.BytesIO()  # torch's own file writer would not report that the disk is full
    torch.save(state, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the state dict in `path`, without executing any code from the file."""
    try:
        return torch.load(path, weights_only=True)
    except (UnpicklingError, RuntimeError, EOFError):  # torch's message advises loading it unsafely
        raise InputError(f"{path} holds more than tensors, or is damaged. Copy it again, or train again.") from None
