"""Query the installed Python packages: their versions, and the optional dependencies."""

import sys
from importlib import metadata
from importlib.util import find_spec

from graphsage_dist.errors import InputError

RECORDED_PACKAGES = ("graphsage-dist", "torch", "torch-geometric", "lightning", "ray", "numpy", "pyarrow")


def get_package_versions() -> dict[str, str]:
    """Return the version of Python and of each installed package that can affect a run's weights."""
    versions = {"python": sys.version.split()[0]}
    for name in RECORDED_PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions


def require_extra(extra: str, *module_names: str) -> None:
    """Raise InputError unless all `module_names`, which the optional dependency group `extra` installs, exist."""
    if not all(find_spec(name) for name in module_names):
        raise InputError(
            f"`{extra}` needs optional dependencies. Install them with: pip install 'graphsage-dist[{extra}]'"
        )
