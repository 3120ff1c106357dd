"""Find Java, and download the Neo4j Community server. It is GPL-3.0, so it is not bundled."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from graphsage_dist.errors import Failure
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import build_directory_once
from graphsage_dist.utils.logging import create_progress_bar, log

MIRROR_VARIABLE = "GRAPHSAGE_MAVEN_MIRROR"
MIN_JAVA_VERSION = 17
CHECKSUM_FILE = Path(__file__).with_name("jars.txt")


@cache
def find_java() -> str:
    """Return the path of a recent enough `java`, from JAVA_HOME, the virtual environment or PATH, in that order."""
    java_homes = filter(None, (os.environ.get("JAVA_HOME"), f"{sys.prefix}/java"))
    candidates = [f"{java_home}/bin/java" for java_home in java_homes] + ["java"]
    for executable in filter(None, map(shutil.which, candidates)):
        banner = subprocess.run([executable, "-version"], capture_output=True, text=True).stderr
        version_match = re.search(r'version "(\d+)', banner)
        if version_match and int(version_match[1]) >= MIN_JAVA_VERSION:
            return executable
    raise Failure(
        f"The workspace's Neo4j needs Java {MIN_JAVA_VERSION} or later on PATH or in JAVA_HOME. Install it with "
        "`apt-get install default-jre-headless` or `conda install -c conda-forge openjdk=25`, or set neo4j.uri."
    )


def fetch_jars(checksum_file: Path = CHECKSUM_FILE) -> Path:
    """Return the directory of the server's jars, which are downloaded once into the user's cache.

    Each line of `checksum_file` pins one jar, with its SHA-256 and its path in a Maven repository.
    """
    lines = checksum_file.read_text().splitlines()
    pins = [line.split() for line in lines if not line.startswith("#")]
    jar_directory = user_cache_path("graphsage-dist") / f"neo4j-{compute_cache_key(pins)}"
    return build_directory_once(jar_directory, lambda output_directory: _download_jars(pins, output_directory))


def _download_jars(pins: list[list[str]], output_directory: Path) -> None:
    import requests
    from jgo import MAVEN_CENTRAL_URL
    from requests.adapters import HTTPAdapter, Retry

    repository = (os.environ.get(MIRROR_VARIABLE) or MAVEN_CENTRAL_URL).rstrip("/")
    session = requests.Session()
    session.mount(repository, HTTPAdapter(max_retries=Retry(4, backoff_factor=0.3, status_forcelist=[429, 502, 503])))

    def download_jar(pin: list[str]) -> None:
        checksum, path = pin
        try:
            response = session.get(f"{repository}/{path}", timeout=120)
            response.raise_for_status()
        except requests.RequestException as error:  # its text has the URL, which may contain a password
            cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            raise Failure(f"Could not fetch {path} ({cause}). Set {MIRROR_VARIABLE} to a Maven repository.") from None
        if hashlib.sha256(response.content).hexdigest() != checksum:
            raise Failure(f"{path} does not match its pinned checksum, so it was discarded. Check {MIRROR_VARIABLE}.")
        (output_directory / Path(path).name).write_bytes(response.content)

    log.info("  fetching Neo4j Community, once (123 MB)")
    with ThreadPoolExecutor(8) as pool, create_progress_bar("Neo4j", len(pins), "jars") as progress:
        for _ in pool.map(download_jar, pins):
            progress.update()


if __name__ == "__main__":
    try:
        find_java()
        fetch_jars()
    except Failure as failure:
        sys.exit(str(failure))
