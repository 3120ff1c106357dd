"""Run the manual's shell and Python blocks with less training and data, and check its links and tables."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from conftest import REPOSITORY_ROOT, find_free_port, find_tool, read_code_blocks, start_fork_server
from graphsage_dist.loaders.synthetic import SyntheticBank

from graphsage_dist import pipeline
from graphsage_dist.config import Config

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
TUTORIAL = REPOSITORY_ROOT / "docs/tutorial.md"
REFERENCE_PAGES = [
    page for page in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))] if page != TUTORIAL
]
PAGES_WITHOUT_RUNNABLE_BLOCKS = ("architecture", "glossary", "limits", "performance")
# These blocks run the project's own scripts, or need a cluster and are run by tests/operations.
SKIPPED_BLOCK_PREFIXES = (
    "scripts/",
    "export BENCHMARK_PYTHON",
    "kubectl",
    "echo '{}'",
    "graphsage-dist run data.path=payments.csv storage",
)
SHORT_TRAINING_OVERRIDES = (
    "train.max_steps=20 train.batch_size=128 fraud.max_steps=20 fraud.explained=2 refresh.steps=5"
)
SCRIPT_REPLACEMENTS = {"max_steps=500": "max_steps=20, batch_size=128", "nodes=30_000": "nodes=8000"}
PAGES_WITHOUT_DATABASE = ("features", "model")
CREATE_EXISTING_GRAPH = """UNWIND range(1000, 1019) AS k CREATE (a:Account {accountNo: k}) WITH collect(a) AS all
UNWIND range(0, 99) AS k WITH k, all[k % 20] AS a, all[(k * k + k / 20) % 20] AS b
CREATE (a)-[:TRANSFER {amount: k + 1, sentAt: date('2024-01-01') + duration({days: k})}]->(b)"""


def list_runnable_blocks(page):
    """Return the (language, text) of each code block in `page` that these tests run or save as a preset."""
    blocks = read_code_blocks(page, "sh|python|yaml")
    return [(language, text) for language, text in blocks if not text.startswith(SKIPPED_BLOCK_PREFIXES)]


def install_command_wrapper(directory):
    """Create `directory`/.venv with a graphsage-dist command that appends SHORT_TRAINING_OVERRIDES."""
    bin_directory = directory / ".venv/bin"
    bin_directory.mkdir(parents=True)
    (bin_directory / "activate").touch()
    wrapper = bin_directory / "graphsage-dist"
    cli_command = shlex.join(start_fork_server().cli_command)
    wrapper.write_text(f'#!/bin/sh\nexec {cli_command} "$@" {SHORT_TRAINING_OVERRIDES} serve.port=$PORT')
    wrapper.chmod(0o755)


def run_script(directory, script, **environment_variables):
    """Run the bash `script` in `directory`, with a free port in place of 8080, and return its standard output."""
    port = str(find_free_port())
    search_path = f"{directory}/.venv/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | environment_variables | {"PORT": port, "PATH": search_path}
    for original, replacement in (SCRIPT_REPLACEMENTS | {"8080": port}).items():
        script = script.replace(original, replacement)
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0 and "Traceback" not in process.stderr, f"{script}\n{process.stderr}"
    assert '"error":' not in process.stdout.replace('"error": null', "")
    return process.stdout


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with the input files that the reference pages name."""
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    bank = SyntheticBank(nodes=1000, payments=20_000, regions=3)
    payments = pa.concat_tables(batch for batch, _ in bank.transactions())
    payments = payments.set_column(0, "source", pc.replace_substring_regex(payments["source"], "^core-9$", "00123"))
    payments = payments.append_column("is_fraud", [rng.random(len(payments)) < 0.02])

    nodes = bank.attributes().select(["id", "type"])
    is_mule, brands = rng.random(len(nodes)) < 0.3, ["aldi", "waitrose", "premier inn", "hilton", "other"]
    attributes = {
        "age": rng.integers(18, 90, len(nodes)),
        "segment": rng.choice(["retail", "business"], len(nodes)),
        "brand": pc.if_else(pc.equal(nodes["type"], "merchant"), rng.choice(brands, len(nodes)), None),
        "mule": is_mule,
        "mule_known": pa.array(np.datetime64("2024-01-01") + rng.integers(360, size=len(nodes)), mask=~is_mule),
    }
    for name, values in attributes.items():
        nodes = nodes.append_column(name, values if isinstance(values, pa.ChunkedArray) else [values])

    is_last_week = pc.field("timestamp") >= datetime(2024, 12, 19, tzinfo=UTC)
    sample = payments.select(["source", "target", "amount", "timestamp"])[:50]
    transfers = sample.rename_columns(["from_iban", "to_iban", "amount", "timestamp"])
    csv_tables = {
        "payments": payments.filter(~is_last_week),
        "week": payments.filter(is_last_week),
        "customers": nodes,
        "cards": sample.rename_columns(["card_no", "shop", "amount", "timestamp"]),
        "transfers/1": transfers.append_column("reference", [range(50)]),
        "devices": pa.table({"iban": ["core-1"], "device": ["phone"]}),
    }
    (directory / "transfers").mkdir()
    for name, table in csv_tables.items():
        pyarrow.csv.write_csv(table, directory / f"{name}.csv")
    pq.write_table(pa.table({"iban": ["core-1"], "mule": [True]}), directory / "customers.parquet")
    workbook = openpyxl.Workbook()
    for row in (["iban", "shop", "amount", "date", "time"], ["core-1", "Aldi", 5, "2024-01-31", "09:41"]):
        workbook.active.append(row)
    workbook.save(directory / "cards.xlsx")

    install_command_wrapper(directory)
    return directory


@pytest.fixture(scope="module")
def published_directory(input_directory, tmp_path_factory):
    """A copy of `input_directory` whose workspace has a published run."""
    directory = shutil.copytree(input_directory, tmp_path_factory.mktemp("published") / "copy")
    run_script(directory, "graphsage-dist run data.path=payments.csv data.nodes=customers.csv")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("page", REFERENCE_PAGES, ids=lambda page: page.stem)
def test_reference_page_blocks_succeed_in_order(page, request, tmp_path, external_neo4j, database):
    blocks = list_runnable_blocks(page)
    if not blocks:
        assert page.stem in PAGES_WITHOUT_RUNNABLE_BLOCKS
        return
    find_tool("curl")
    fixture_name = "input_directory" if page.stem in ("README", "data") else "published_directory"
    directory = shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "copy", symlinks=True)
    database.query(CREATE_EXISTING_GRAPH)
    neo4j_variables = {
        "NEO4J_URI": external_neo4j.uri,
        "NEO4J_PASSWORD": Path(external_neo4j.password_file).read_text(),
    }
    config = Config(str(directory / "workspace"))
    if page.stem not in PAGES_WITHOUT_DATABASE:
        pipeline.start_database(config)  # otherwise each command would start and stop it
    try:
        for language, text in blocks:
            if language != "yaml":
                script = text if language == "sh" else f"python <<'END'\n{text}END"
                assert run_script(directory, script, **neo4j_variables)
            elif path_match := re.search(r"^# (presets/\S+)", text, re.MULTILINE):
                preset_path = directory / path_match[1]
                preset_path.parent.mkdir(parents=True, exist_ok=True)
                preset_path.write_text(text)
    finally:
        pipeline.stop_database(config)


@pytest.mark.slow
def test_tutorial_runs_from_empty_directory_to_refreshed_version(tmp_path):
    install_command_wrapper(tmp_path)
    try:
        outputs = {script: run_script(tmp_path, script) for _, script in list_runnable_blocks(TUTORIAL)}
    finally:
        pipeline.stop_database(Config(str(tmp_path / "workspace")))

    def get_output(script_fragment):
        [output] = [output for script, output in outputs.items() if script_fragment in script]
        return output

    _db_start_output, run_output = get_output("graphsage-dist run ").splitlines()
    first_run = json.loads(run_output)
    assert first_run["added"] == json.loads(get_output("graphsage-dist inspect"))["transactions"]
    assert f"({first_run['published']}, 32)" in get_output("embeddings.parquet")
    assert len(parse_csv(get_output("graphsage-dist similar"))) == 5
    assert len(parse_csv(get_output("db.index.vector.queryNodes"))) == 5
    assert json.loads(get_output("graphsage-dist fraud"))["scored"] > 0
    assert len(parse_csv(get_output("a.fraud_score"))) == 5
    assert get_output("data.path=week-in-pence.csv") == "exit code 3\n"
    version = json.loads(get_output("data.path=week.csv"))
    assert (version["model"], version["previous"], version["problems"]) == ("warm", first_run["run"], [])
    load_states = [row["state"] for row in parse_csv(get_output("graphsage-dist loads"))]
    assert load_states == ["committed", "refused", "committed"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_and_anchors_exist(page):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_table_headers_have_no_empty_cell(page):
    header_rows = re.findall(r"^(\|.*)\n\|[-:| ]+$", page.read_text(), re.MULTILINE)
    assert [row for row in header_rows if re.search(r"\|\s*\|", row)] == []
