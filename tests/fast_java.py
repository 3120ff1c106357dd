"""Build TEST_JAVA_HOME, whose `java` starts Neo4j in half of the time. The tests start dozens of servers.

That `java` is a script. It runs the real one with an ahead-of-time cache of Neo4j's classes, and without the optimizing
compiler, whose work a short-lived server does not repay. A Java older than 25 ignores the cache options.
"""

import os
import shlex
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from conftest import TEST_JAVA_HOME
from small_bank import configure_small_model, make_week, write_table

from graphsage_dist import pipeline
from graphsage_dist.config import Config, Neo4jConfig
from graphsage_dist.database.server.jars import fetch_jars, find_java
from graphsage_dist.database.server.process import MAIN_CLASS
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import build_directory_once, update_symlink

JVM_OPTIONS = "-XX:+IgnoreUnrecognizedVMOptions -XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"


def write_java_script(java_home, java, argument_fragment, cache_option):
    """Write `java_home`/bin/java, which adds `cache_option` to a command line that contains `argument_fragment`."""
    command = f"exec {shlex.quote(java)} {JVM_OPTIONS}"
    script = java_home / "bin/java"
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"""#!/bin/sh
case "$*" in *{shlex.quote(argument_fragment)}*) {command} {cache_option}="${{0%/*}}/neo4j.aot" "$@" ;; esac
{command} "$@"
""")
    script.chmod(0o755)


def run_typical_commands(directory):
    config = configure_small_model(Config(str(directory / "workspace"), neo4j=Neo4jConfig(heap_gb=1, page_cache_gb=1)))
    first, second = (write_table(directory / f"{number}.csv", make_week(number)) for number in range(2))
    pipeline.start_database(config)
    try:
        pipeline.ingest(config, first)
        pipeline.run(config, second)
        pipeline.unload(config, second)
    finally:
        pipeline.stop_database(config)


def build_java_home(java_home):
    """Record the classes that a server loads, which it writes to the cache when it stops."""
    print("Recording the classes of Neo4j for the tests, once. This takes a few minutes.", file=sys.stderr)
    java = find_java()
    write_java_script(java_home, java, MAIN_CLASS, "-XX:AOTCacheOutput")
    find_java.cache_clear()
    with patch.dict(os.environ, JAVA_HOME=str(java_home)), tempfile.TemporaryDirectory() as directory:
        run_typical_commands(Path(directory))
    write_java_script(java_home, java, str(fetch_jars()), "-XX:AOTCache")


if __name__ == "__main__":
    java_path = Path(find_java()).resolve()
    cache_key = compute_cache_key([str(java_path), java_path.stat().st_mtime, JVM_OPTIONS])
    java_home = build_directory_once(Path(f"{fetch_jars()}-test-java-{cache_key}"), build_java_home)
    update_symlink(TEST_JAVA_HOME, java_home)
