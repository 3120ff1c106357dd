"""The workspace's own Neo4j: one process on loopback, shared by the commands that need it at the moment."""

import fcntl
import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from graphsage_dist.config import Neo4jConfig
from graphsage_dist.database.server.jars import fetch_jars, find_java
from graphsage_dist.errors import Failure
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.locks import hold_file_lock, try_lock_handle
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.system import describe_full_disk, set_parent_death_signal

START_TIMEOUT_SECONDS = 1800  # recovery after a crash can take minutes
STOP_TIMEOUT_SECONDS = 600
POLL_INTERVAL_SECONDS = 0.05
MAX_ERROR_OUTPUT_LENGTH = 2000
MAIN_CLASS = "org.neo4j.server.CommunityEntryPoint"
HOME_OPTION = "--home-dir="
SERVER_ID_OPTION = "-Dgraphsage.server.id="
# Less inlining halves the JIT compiler's work, which is a fifth of a command's work on a newly started server.
WARM_UP_JVM_OPTIONS = ("-XX:MaxInlineLevel=8", "-XX:InlineSmallCode=1000", "-XX:FreqInlineSize=150")
SETTINGS = {
    "dbms.usage_report.enabled": "false",
    "client.allow_telemetry": "false",
    "server.bolt.telemetry.enabled": "false",
    "server.http.enabled": "false",
    "server.bolt.enabled": "true",
    "dbms.security.auth_enabled": "true",
    "server.directories.import": "import",  # LOAD CSV reads local files there and nowhere else
    "db.tx_log.preallocate": "false",  # an empty database takes 515 MB otherwise
    "db.tx_log.rotation.retention_policy": "keep_none",
    "internal.dbms.bolt.netty_server_shutdown_quiet_period": "0",  # a stop takes 10 s otherwise
    "internal.dbms.index.vector.population_ram_buffer_size": "32",  # keeps a large index below 1,000 segments
}


class LocalServer:
    """The server whose configuration, data and password are in the directory `home`.

    Each command that uses the server holds a shared lock on the file `users`, so an exclusive lock on it succeeds only
    if the server is unused. The file `lock` serializes starts and stops, and `keep` exists after `db start`.
    """

    def __init__(self, home: Path, config: Neo4jConfig) -> None:
        self.home = home
        self.config = config
        self.password_file = home / "password"
        self._state_file = home / "server.json"
        self._keep_file = home / "keep"
        self._lock_file = home / "lock"
        self._users_file = home / "users"
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def exists(self) -> bool:
        """Whether the database has been created. The server need not be running."""
        return (self.home / "data").exists()

    @contextmanager
    def ensure_running(self, on_starting: Callable[[], Any] = lambda: None) -> Iterator[str]:
        """Keep the server running during the block, and yield its URI. `on_starting` is called while it starts up.

        The last command to exit stops the server, even one that a killed command left behind.
        """
        self._create_home()
        with self._users_file.open("a") as users_handle:
            try:
                with hold_file_lock(self._lock_file, "another command to start or stop Neo4j"):
                    fcntl.flock(users_handle, fcntl.LOCK_SH)
                    uri = self._start_server(on_starting)
                yield uri
            finally:
                fcntl.flock(users_handle, fcntl.LOCK_UN)
                self.stop_if_unused()

    def stop_if_unused(self) -> bool:
        """Stop the server unless a command or `db start` needs it, and return whether it is stopped."""
        with self._users_file.open("a") as users_handle:
            # Test before taking `lock`, to avoid waiting for a command that is starting or stopping the server.
            if not try_lock_handle(users_handle):
                return False
            fcntl.flock(users_handle, fcntl.LOCK_UN)
            with hold_file_lock(self._lock_file):
                is_unused = not self._keep_file.exists() and try_lock_handle(users_handle)
                if is_unused:
                    self._stop_server()
                fcntl.flock(users_handle, fcntl.LOCK_UN)
        return is_unused

    def keep_running(self) -> str:
        """Start the server, keep it running until `release`, and return its URI."""
        with self.ensure_running() as uri:
            self._keep_file.touch()
            return uri

    def release(self) -> None:
        """Undo `keep_running`, so that the server stops as soon as no command is using it."""
        if self.home.exists():
            self._keep_file.unlink(missing_ok=True)
            if not self.stop_if_unused():
                log.info("Another command is using Neo4j, and will stop it when it ends.")

    @contextmanager
    def create_database(self) -> Iterator[Path | None]:
        """Yield a temporary home directory whose data then becomes the database, or None if there is one already."""
        self._create_home()
        with hold_file_lock(self._lock_file, "another command to start or stop Neo4j"):
            if self.exists:
                yield None
            else:
                with self._create_data_directory() as temporary_home:
                    yield temporary_home

    def run_admin_tool(self, home: Path, *arguments: str) -> None:
        """Run neo4j-admin. Its arguments go through a file, which keeps a password out of the process list."""
        argument_file = home / f"{arguments[0]}.arguments"
        argument_file.write_text("\n".join(arguments))
        command = self._build_java_command("-Xmn256m", "org.neo4j.cli.AdminTool", f"@{argument_file.name}")
        stdout = stderr = ""
        with subprocess.Popen(
            command,
            cwd=home,
            env=_build_environment(home),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # Otherwise a killed command's importer would write into the next command's directory.
            preexec_fn=set_parent_death_signal,
        ) as process:
            try:
                disk_error = describe_full_disk(home)
                while not disk_error and process.returncode is None:  # on a full disk, the importer hangs
                    with suppress(subprocess.TimeoutExpired):
                        stdout, stderr = process.communicate(timeout=0.5)
                    disk_error = describe_full_disk(home)
            finally:
                process.kill()
        if process.returncode:
            output = (stderr or stdout)[:MAX_ERROR_OUTPUT_LENGTH]
            detail = disk_error or f"\n{output}"
            raise Failure(f"neo4j-admin {' '.join(arguments[:2])} failed. {detail}")

    def _create_home(self) -> None:
        fetch_jars()  # this and `find_java` come first, so that a Failure leaves no directory behind
        find_java()
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def _create_data_directory(self) -> Iterator[Path]:
        """Yield a temporary home directory. After the block, its data becomes the database atomically."""
        with atomic_write(self.home / "data") as data_directory, ThreadPoolExecutor() as pool:
            temporary_home = data_directory.parent
            self._write_settings(temporary_home, port=0)
            with atomic_write(self.password_file) as temporary_path:
                temporary_path.touch(mode=0o600)
                temporary_path.write_text(secrets.token_hex(20))
            password = self.password_file.read_text()
            password_future = pool.submit(self.run_admin_tool, temporary_home, "dbms", "set-initial-password", password)
            yield temporary_home
            password_future.result()

    def _write_settings(self, home: Path, port: int) -> None:
        settings = {
            **SETTINGS,
            "server.bolt.listen_address": f"127.0.0.1:{port}",
            "server.bolt.advertised_address": f"127.0.0.1:{port}",
            "server.memory.pagecache.size": f"{self.config.page_cache_gb}g",
        }
        (home / "conf").mkdir(exist_ok=True)
        (home / "conf/neo4j.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def _build_java_command(self, *arguments: str) -> list[str]:
        module_options = [f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.nio", "java.io", "sun.nio.ch")]
        options = [
            f"-Xmx{self.config.heap_gb}g",
            "-XX:+UseParallelGC",
            "-XX:+UseTransparentHugePages",
            "-XX:+ExitOnOutOfMemoryError",
            "-XX:-UsePerfData",
        ]
        return [
            find_java(),
            *options,
            *module_options,
            "-Djava.net.preferIPv4Stack=true",
            "-cp",
            f"{fetch_jars()}/*",
            *arguments,
        ]

    def _find_process(self) -> psutil.Process | None:
        """Return the live server process of `home`, or None.

        The `server_id` in server.json guards against pid reuse. A copied workspace has the same server.json, so the
        process's working directory, which follows a rename, must also be `home`.
        """
        with suppress(FileNotFoundError, ProcessLookupError, ValueError, psutil.Error):
            state = json.loads(self._state_file.read_text())
            process = psutil.Process(state["pid"])
            # The state files of older releases have no `server_id`.
            argument = SERVER_ID_OPTION + state["server_id"] if "server_id" in state else MAIN_CLASS
            if argument not in process.cmdline():
                return None
            try:
                working_directory = Path(f"/proc/{process.pid}/cwd").stat()
            except PermissionError:  # the process is another user's
                return None if self._was_moved(process) else process
            # A move to another file system copies the directory and deletes the original.
            if os.path.samestat(working_directory, self.home.stat()) or not working_directory.st_nlink:
                return process
        return None

    def _was_moved(self, process: psutil.Process) -> bool:
        """Return whether the server's --home-dir argument no longer refers to this home directory."""
        with suppress(psutil.Error):
            for argument in process.cmdline():
                if argument.startswith(HOME_OPTION):
                    original_home = Path(argument.removeprefix(HOME_OPTION))
                    return not (os.access(original_home, os.F_OK) and self.home.samefile(original_home))
        return False

    def _start_server(self, on_starting: Callable[[], Any]) -> str:
        """Launch the server unless it is running, wait until it accepts connections, and return its URI."""
        process = self._find_process()
        if not process:
            self._keep_file.unlink(missing_ok=True)
            process = self._launch_process()
        elif self._was_moved(process):
            log.info("  the workspace was moved while Neo4j was running, so Neo4j restarts")
            self._stop_server()
            process = self._launch_process()
        on_starting()
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while "Started." not in (self.home / "console.log").read_text(errors="replace"):
            time.sleep(POLL_INTERVAL_SECONDS)
            disk_error = describe_full_disk(self.home)
            if disk_error or _has_exited(process) or time.monotonic() > deadline:
                detail = disk_error or f"See {self.home}/console.log."
                raise Failure(f"Neo4j did not start. {detail}")
        port = json.loads(self._state_file.read_text())["port"]
        return f"bolt://127.0.0.1:{port}"

    def _launch_process(self) -> psutil.Process:
        log.info("  starting Neo4j")
        if not self.exists:
            with self._create_data_directory():
                pass
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._write_settings(self.home, port)
        server_id = secrets.token_hex(8)
        options = [f"-Xms{self.config.heap_gb}g", *WARM_UP_JVM_OPTIONS, SERVER_ID_OPTION + server_id, MAIN_CLASS]
        arguments = [f"{HOME_OPTION}{self.home}", f"--config-dir={self.home / 'conf'}", "--console-mode"]
        # The child writes the state file itself, so that no server runs unrecorded if this process is killed.
        state_template = f'{{"pid": %d, "port": {port}, "server_id": "{server_id}"}}'
        shell_script = f"""printf '{state_template}' $$ > {self._state_file.name} && exec "$@" """
        with (self.home / "console.log").open("w") as console:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", shell_script, "neo4j", *self._build_java_command(*options, *arguments)],
                cwd=self.home,
                env=_build_environment(self.home),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        return psutil.Process(self._child.pid)

    def _stop_server(self) -> None:
        process = self._find_process()
        if not process and self._child and self._child.poll() is None:
            process = psutil.Process(self._child.pid)
        if process:
            with suppress(psutil.NoSuchProcess):
                if self._was_moved(process):
                    # An orderly shutdown would write to the old path, which may be another workspace's by now.
                    # The transaction log recovers the database at the next start.
                    process.kill()
                else:
                    process.terminate()
                deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
                while not _has_exited(process):
                    time.sleep(POLL_INTERVAL_SECONDS)
                    if time.monotonic() > deadline or describe_full_disk(self.home):
                        process.kill()  # the next start recovers the database
        if self._child:
            self._child.poll()
        self._state_file.unlink(missing_ok=True)


def _has_exited(process: psutil.Process) -> bool:
    """Return whether all threads have exited. The main thread can be a zombie while the others still run."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


def _build_environment(home: Path) -> dict[str, str]:
    return {
        **os.environ,
        "NEO4J_HOME": str(home),
        "NEO4J_CONF": str(home / "conf"),
        "LC_ALL": "C.UTF-8",  # otherwise Java cannot open a path with non-ASCII characters
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # gives the server's caches huge pages
    }
