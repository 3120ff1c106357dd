"""Errors that a user can act on. The command line prints them without a traceback, and exits with their `exit_code`."""

import errno


class Failure(Exception):
    """A command could not be completed. The message names the cause and the fix."""

    exit_code = 1


class InputError(Failure):
    """The input data or the configuration is invalid."""

    exit_code = 2


class InsufficientResourcesError(InputError):
    """The Ray cluster is too small or too busy to schedule the job."""


class DataQualityError(Failure):
    """The new data failed a data-quality check, so `refresh` published nothing."""

    exit_code = 3


class StorageError(Failure):
    """A request to the shared storage failed or timed out. The cause may be transient."""


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded disk quota."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
