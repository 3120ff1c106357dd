"""Join a Ray cluster, or start a local one that neither listens nor connects beyond the loopback interface."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from graphsage_dist.errors import Failure, InputError
from graphsage_dist.training.environment import override_environment
from graphsage_dist.utils.files import open_temporary_directory
from graphsage_dist.utils.logging import log

SESSION_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run` uploads the working directory
    "RAY_ENABLE_AUTO_CONNECT": "0",  # otherwise a thread that outlives the session starts another Ray
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on 127.0.0.1 on Linux too
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
RAY_INIT_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
CONNECT_TIMEOUT_SECONDS = 5
MAX_TEMPORARY_ROOT_LENGTH = 20  # of $TMPDIR, because the paths of Ray's sockets in it are limited to 107 bytes
_local_ray_directories: list[Path] = []  # has one entry while a Ray that this process started is running


@contextmanager
def open_ray_session(address: str | None, cpu_count: int = 1, timeout_seconds: int = 60) -> Iterator[Path | None]:
    """Join the Ray cluster at `address` for the block, or start a local one with at least `cpu_count` logical CPUs.

    Yield the local Ray's private temporary directory, or None for a joined cluster. An open connection is reused.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield next(iter(_local_ray_directories), None)
        return
    with ExitStack() as stack:
        stack.enter_context(override_environment(**SESSION_ENVIRONMENT))
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray would print its warnings among the command's results
        local_ray_directory = None
        if not address:
            local_ray_directory = stack.enter_context(_create_ray_directory())
            _local_ray_directories.append(local_ray_directory)
            stack.callback(_local_ray_directories.clear)
            stack.enter_context(
                override_environment(**LOOPBACK_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=_get_auth_token())
            )
        import ray

        original_handlers = {}
        if threading.current_thread() is threading.main_thread():
            original_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

        def restore_signal_handlers() -> None:
            """`ray.init` replaces the handlers and never restores them, and its SIGTERM handler aborts the process."""
            for number, handler in original_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

        stack.callback(restore_signal_handlers)
        stack.callback(ray.shutdown)
        stack.callback(restore_signal_handlers)  # for a second Ctrl-C during the shutdown
        if local_ray_directory:
            _start_local_ray(local_ray_directory, cpu_count, stack)
        else:
            _join_cluster(str(address), timeout_seconds)
        restore_signal_handlers()
        try:
            yield local_ray_directory
        except ray.exceptions.RayError as error:
            raise Failure(f"Ray failed: {error}") from error


def _start_local_ray(ray_directory: Path, min_cpu_count: int, session_stack: ExitStack) -> None:
    import ray
    from ray._private import ray_constants

    log.info("  starting Ray")
    # Ray derives this from RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER on import, which may have happened before the session.
    session_stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Ray's head queries cloud metadata addresses to detect its provider, unless this file is in its home directory.
    (ray_directory / "ray_bootstrap_config.yaml").write_text("{}")
    user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
    with override_environment(HOME=str(ray_directory), PYTHONUSERBASE=user_base):
        cpu_count = max(min_cpu_count, len(os.sched_getaffinity(0)))
        ray.init("local", num_cpus=cpu_count, include_dashboard=False, _temp_dir=str(ray_directory), **RAY_INIT_OPTIONS)


def _join_cluster(address: str, timeout_seconds: int) -> None:
    """Wait until the cluster's head accepts connections, and connect to it."""
    import ray
    from ray._private.services import canonicalize_bootstrap_address

    message_prefix = f"Cannot join Ray at cluster.address={address}"
    deadline = time.monotonic() + timeout_seconds
    for attempt in count():  # `ray.init` would retry for many minutes
        try:
            head_address = canonicalize_bootstrap_address(address) if address == "auto" else address
            host, _, port = str(head_address).rpartition(":")
            connect_timeout_seconds = min(timeout_seconds, CONNECT_TIMEOUT_SECONDS)
            socket.create_connection((host.strip("[]"), int(port)), connect_timeout_seconds).close()
            break
        except (OSError, OverflowError, ValueError) as error:
            if time.monotonic() > deadline or not isinstance(error, ConnectionError | TimeoutError):
                raise InputError(f"{message_prefix}: {error}. Is its head running?") from None
            if attempt == 0:
                log.info("  waiting for Ray at %s, at most %d s", address, timeout_seconds)
            time.sleep(1)
    try:
        ray.init(address, **RAY_INIT_OPTIONS)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"{message_prefix}: the cluster requires its token. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN_PATH."
        ) from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{message_prefix}: {error}\nRun this on a machine of the cluster, or use `ray job submit`."
        ) from None


def _create_ray_directory() -> AbstractContextManager[Path]:
    is_default_root_too_long = len(tempfile.gettempdir()) > MAX_TEMPORARY_ROOT_LENGTH
    return open_temporary_directory("/tmp" if is_default_root_too_long else None)


@cache
def _get_auth_token() -> str:
    """Return one random token for the whole process, because Ray caches the first token that it reads."""
    return secrets.token_hex(32)
