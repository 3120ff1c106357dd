"""The package's logger, and progress bars. Both write to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from graphsage_dist.utils.system import release_memory

log = logging.getLogger("graphsage_dist")

LOG_INTERVAL_SECONDS = 30  # between progress lines, if standard error is not a terminal
MIN_ABBREVIATED_TOTAL = 10_000  # from this total on, counts are shown as 12.3k


def create_progress_bar(title: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    """Return a progress bar that counts from `initial` to `total`, which is None if it is unknown.

    It appears only after a delay, so a short task shows none. Without a terminal, it writes log lines instead.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total is None or total >= MIN_ABBREVIATED_TOTAL,
        leave=False,
        file=sys.stderr if is_terminal else _LogWriter(),
        ascii=not is_terminal,
        delay=0.5 if is_terminal else LOG_INTERVAL_SECONDS,
        mininterval=0.2 if is_terminal else LOG_INTERVAL_SECONDS,
        maxinterval=LOG_INTERVAL_SECONDS,
    )


class _LogWriter:
    """A file-like object that sends each non-blank write to the logger."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info("  %s", text.strip())


@contextmanager
def log_stage(name: str) -> Iterator[None]:
    """Log the start and the duration of one stage of a command, and first release the memory of earlier stages."""
    log.info("%s", name)
    release_memory()
    start_time = time.perf_counter()
    yield
    log.info("  done in %.1f s", time.perf_counter() - start_time)
