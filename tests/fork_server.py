"""Run graphsage-dist in a fork of a process that has already imported torch, Lightning and PyG, which is slow.

`fork_server.py serve SOCKET` starts that process. `fork_server.py run SOCKET ARGUMENT...` then acts like the command:
the fork gets its arguments, working directory, environment and standard streams, and is terminated if it is killed.
The server imports nothing of graphsage_dist, so each command still imports its own modules.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

STANDARD_STREAMS = [0, 1, 2]
MAX_REQUEST_BYTES = 1 << 17
CRASH_EXIT_CODE = 255


def run_client(connection, arguments):
    """Return the exit code of the command."""
    request = json.dumps([arguments, str(Path.cwd()), dict(os.environ)])
    socket.send_fds(connection, [request.encode()], STANDARD_STREAMS)
    return int(connection.recv(8) or CRASH_EXIT_CODE)


def import_libraries():
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as the command does before it imports torch
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        import lightning  # noqa: F401
        import torch_geometric.nn  # noqa: F401
    gc.freeze()
    gc.enable()


def fork_for_each_client(listener):
    """Return a client's connection in each fork. In the server, this never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    warnings.filterwarnings("ignore", ".*use of fork")  # the threads of OpenBLAS and jemalloc are safe to fork
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def run_command(connection):
    """Run the client's command in this process, and return its exit code."""
    request, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, len(STANDARD_STREAMS))
    sys.argv[1:], directory, environment = json.loads(request)
    for descriptor, stream in zip(descriptors, STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=terminate_on_disconnect, args=[connection], daemon=True).start()
    from graphsage_dist.cli import main

    try:
        main()
    except SystemExit as error:
        return error.code or 0
    return 0


def terminate_on_disconnect(connection):
    connection.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)


def exit_fork(connection, exit_code):
    """Send the client the `exit_code`, and exit without freeing the libraries' objects, which takes seconds."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the client is about to disconnect
    with suppress(BrokenPipeError):
        sys.stdout.flush()
        connection.send(str(exit_code).encode())
    os._exit(0)


def run_server(listener):
    final_callbacks = ExitStack()
    atexit.register(final_callbacks.close)  # the first handler to be registered runs last
    import_libraries()
    connection = fork_for_each_client(listener)
    final_callbacks.callback(exit_fork, connection, run_command(connection))


if __name__ == "__main__":
    mode, socket_path, *command_arguments = sys.argv[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as endpoint:
        if mode == "serve":
            endpoint.bind(f"{socket_path}.new")
            endpoint.listen()
            Path(f"{socket_path}.new").rename(socket_path)  # a client can connect as soon as the path exists
            run_server(endpoint)
        else:
            endpoint.connect(socket_path)
            sys.exit(run_client(endpoint, command_arguments))
