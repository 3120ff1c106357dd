"""Deduplication without Neo4j."""

import subprocess
import sys

from graphsage_dist.loaders.table import Table
from small_bank import make_week, write_table

from graphsage_dist.ingest.loads import RowStatus
from graphsage_dist.ingest.plan import plan_first_loads
from graphsage_dist.ingest.staging import stage_source


def test_planning_imports_no_database_module():
    code = "import sys, graphsage_dist.ingest.plan, graphsage_dist.ingest.staging; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "graphsage_dist.ingest.content_duplicates" in modules
    assert not {"neo4j", "graphsage_dist.database"} & set(modules)


def test_rows_that_an_earlier_file_has_are_content_duplicates(tmp_path):
    rows = make_week(0, 60)
    write_table(tmp_path / "in/1.csv", rows[:40])
    write_table(tmp_path / "in/2.csv", rows[20:])
    with stage_source(Table(str(tmp_path / "in"))) as staging:
        plan_first_loads(staging)
    first_statuses, second_statuses = (load.statuses.tolist() for load in staging.loads)
    assert first_statuses == [RowStatus.NEW] * 40
    assert second_statuses == [RowStatus.CONTENT_DUPLICATE] * 20 + [RowStatus.NEW] * 20
