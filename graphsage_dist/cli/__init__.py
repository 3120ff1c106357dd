"""The command line: parse the arguments, compose the settings, call one command and print its result."""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from dataclasses import asdict, replace
from importlib import metadata
from types import FrameType

from graphsage_dist.cli.accepted_keys import SNAPSHOT_READERS, check_command_line
from graphsage_dist.cli.handlers import COMMANDS
from graphsage_dist.cli.help_text import build_reference
from graphsage_dist.commands.db import stop_orphaned_server
from graphsage_dist.config.compose import SearchOptions, Settings, compose_settings, list_command_line_keys
from graphsage_dist.errors import Failure, InputError, is_disk_full_error
from graphsage_dist.source import has_input
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.output import escape_control_characters, print_rows, print_summary

FULL_DISK_MESSAGE = "The disk of the workspace or of $TMPDIR is full. Free some space, and the same command resumes."
SWEEPABLE_COMMANDS = ("train", "run")
SIGNAL_EXIT_CODE_BASE = 128  # a shell reports a process that a signal ended as this plus the signal's number


def main() -> None:
    """Run the command in `sys.argv`. A failure that the user can act on is printed without a traceback."""
    _configure_process()
    _configure_logging()
    try:
        execute_command_line(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Failure, OSError, UnicodeError) as error:
        log.error("error: %s", FULL_DISK_MESSAGE if is_disk_full_error(error) else error)
        sys.exit(error.exit_code if isinstance(error, Failure) else 1)
    except KeyboardInterrupt:
        log.error("interrupted. The same command resumes.")
        sys.exit(SIGNAL_EXIT_CODE_BASE + signal.SIGINT)


def execute_command_line(arguments: list[str]) -> None:
    """Run the command line `arguments`, which are a command, its KEY=VALUE overrides and any options."""
    parser = _build_parser()
    options, unknown_options = parser.parse_known_intermixed_args(arguments)
    if options.help or not arguments:
        print(parser.format_help(), build_reference(), sep="\n")
        return
    if unknown_options:
        option_name = unknown_options[0].partition("=")[0]  # its value may be a secret
        raise InputError(f"There is no option {option_name}. Settings look like KEY=VALUE; see --help.")

    command_length = 2 if options.words[:1] == ["db"] else 1
    command = " ".join(options.words[:command_length])
    overrides = options.words[command_length:]
    if command not in COMMANDS:
        raise InputError(f"There is no command {command.partition('=')[0]!r}. Choose from {', '.join(COMMANDS)}.")
    if options.show_config:
        _print_config(compose_settings(overrides, options.config_dir))
    elif options.multirun:
        _run_sweep(command, overrides, options.config_dir)
    else:
        _run_command(command, overrides, options.config_dir)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("graphsage-dist", "%(prog)s COMMAND [KEY=VALUE ...]", add_help=False)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="Show this help.")
    parser.add_argument("-m", "--multirun", action="store_true", help="Sweep train or run over values such as KEY=A,B.")
    parser.add_argument("--version", action="version", version=metadata.version("graphsage-dist"))
    parser.add_argument("--config-dir", metavar="DIR", help="Read your own presets, such as DIR/experiment/mine.yaml.")
    parser.add_argument("--show-config", action="store_true", help="Print the settings as JSON, and run nothing.")
    return parser


def _print_config(settings: Settings) -> None:
    sections = {**asdict(settings.config), "data": asdict(settings.source)}
    del sections["given_keys"]
    print(json.dumps(sections, indent=2))


def _run_command(command: str, overrides: list[str], config_dir: str | None) -> None:
    settings = compose_settings(overrides, config_dir)
    check_command_line(command, settings, overrides)
    if command.startswith("db") and settings.config.neo4j.uri:
        raise InputError("db starts and stops the workspace's own server. Leave out neo4j.uri.")
    if command in SWEEPABLE_COMMANDS and settings.search != SearchOptions():
        raise InputError("The search.* settings describe a sweep. Add -m.")
    try:
        summary = COMMANDS[command].handler(_resolve_source(command, settings, overrides))
        if summary:
            print_summary(summary, settings.options.format)
    finally:
        stop_orphaned_server(settings.config)


def _run_sweep(command: str, overrides: list[str], config_dir: str | None) -> None:
    from graphsage_dist.sweeps.space import Space
    from graphsage_dist.sweeps.sweep import sweep

    if command not in SWEEPABLE_COMMANDS:
        raise InputError(f"-m sweeps train or run, not {command}.")
    space = Space.of(overrides, config_dir)
    check_command_line(command, space.settings, overrides)
    stop_orphaned_server(space.settings.config)
    space = replace(space, settings=_resolve_source(command, space.settings, overrides))
    columns, rows = sweep(space, ingest=command == "run")
    print_rows(columns, rows, space.settings.options.format)


def _resolve_source(command: str, settings: Settings, overrides: list[str]) -> Settings:
    """Return `settings`, without its source if `command` reads a snapshot and the command line has no `data.*` key.

    The source then comes from a preset. Ingesting it could load files that failed the data-quality checks of `refresh`.
    """
    has_data_key = any(key.startswith("data.") for key in list_command_line_keys(overrides))
    if command not in (*SNAPSHOT_READERS, "score") or has_data_key:
        return settings
    if has_input(settings.source):
        log.warning("`%s` reads a snapshot, and not the preset's data. `snapshot` loads that first.", command)
    return settings._replace(source=None)


def _configure_process() -> None:
    gc.set_threshold(100_000)  # imports and the Neo4j driver allocate millions of long-lived objects
    # With the default (300,000), idle OpenMP threads busy-wait, and two commands that share cores run 40 times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # No process is ever forked. With any other start method, the locks of tqdm and ThreadPool would start a resource
    # tracker process, which keeps running if this process is killed.
    multiprocessing.set_start_method("fork")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP, which must stay so
            signal.signal(signal_number, _exit_on_signal)


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> None:
    """Raise SystemExit, so that `finally` blocks stop the servers and release the locks."""
    sys.exit(SIGNAL_EXIT_CODE_BASE + signal_number)


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    for library in ("neo4j", "hydra"):  # their failures reach the user as our own messages
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore", FutureWarning)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters other than newlines, since a message may quote a user's data."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(escape_control_characters(line) for line in super().format(record).split("\n"))
