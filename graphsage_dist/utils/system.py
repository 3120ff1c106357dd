"""Operating-system calls for memory, disk space and the lifetime of a process. They require Linux and glibc."""

import ctypes
import shutil
import signal
import sys
from pathlib import Path

import psutil

LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_THRESHOLD = -3  # from malloc.h
PR_SET_PDEATHSIG = 1  # from prctl.h

MIN_FREE_DISK_BYTES = 1 << 20
CGROUP_MEMORY_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_total_memory_bytes() -> int:
    """Return the machine's total memory, or the container's limit if that is less."""
    limits = [path.read_text().strip() for path in CGROUP_MEMORY_LIMIT_PATHS if path.exists()]
    numeric_limits = [int(limit) for limit in limits if limit.isdigit()]  # "max" means no limit
    return min([psutil.virtual_memory().total, *numeric_limits])


def get_private_memory_bytes(process: psutil.Process | None = None) -> int:
    """Return the resident memory of `process` (by default this one), without the reclaimable pages of mapped files."""
    memory = (process or psutil.Process()).memory_info()
    return memory.rss - memory.shared


def enable_memory_reuse() -> None:
    """Make glibc reuse freed large blocks. Page faults on newly mapped tensors can double a training step's time."""
    LIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    LIBC.mallopt(M_TRIM_THRESHOLD, 256 << 20)


def release_memory() -> None:
    """Return the free memory of glibc's and Arrow's allocators to the system, since neither can reuse the other's."""
    LIBC.malloc_trim(0)
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()


def set_parent_death_signal() -> None:
    """Make the kernel send SIGKILL to this process when its parent exits."""
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def get_free_disk_bytes(directory: Path) -> int:
    """Return the free space on the file system of `directory`, which need not exist yet."""
    return shutil.disk_usage(find_existing_ancestor(directory)).free


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, and else its nearest ancestor that does."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def describe_full_disk(directory: Path) -> str | None:
    """Return an error message if the file system of `directory` has under 1 MiB free, and else None."""
    if get_free_disk_bytes(directory) < MIN_FREE_DISK_BYTES:
        return f"The disk of {directory} is full. Free some space, and run the same command again to resume."
    return None
