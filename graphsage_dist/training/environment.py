"""Temporary changes to the environment variables, through which Lightning and Ray are configured."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set `variables` for the block. Afterwards, undo every change to `os.environ`, including the block's own."""
    original_variables = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in set(os.environ) - set(original_variables):
            os.environ.pop(name, None)
        os.environ.update(original_variables)
