"""Restore the workspaces in tests/stored, which earlier versions of the product wrote.

stored/N is a workspace of format N after `run` on payments.csv, without its server and caches. Its graph.json is what
Neo4j then held. stored/2-NAME are further workspaces of format 2, each with its input files in input/.
"""

import json
import shutil
from pathlib import Path

from conftest import REPOSITORY_ROOT

STORED_DIRECTORY = REPOSITORY_ROOT / "tests/stored"


def restore_workspace(config, database, name):
    """Copy stored/`name` to `config.workspace`, write its graph to `database`, and return the workspace's path."""
    root = Path(shutil.copytree(STORED_DIRECTORY / name, config.workspace, symlinks=True))
    graph = json.loads((root / "graph.json").read_text())
    for labels, properties in graph["nodes"]:
        database.query(f"CREATE (n:{':'.join(labels)}) SET n = $properties", properties=properties)
    database.query(
        """UNWIND $rows AS row MATCH (s:Entity {id: row[0]}), (t:Entity {id: row[1]})
        CREATE (s)-[r:$(coalesce(row[3], 'PAID'))]->(t) SET r = row[2] SET r.timestamp = datetime(r.timestamp)""",
        rows=graph["payments"],
    )
    for key in graph.get("property_keys", []):
        database.query("CALL db.createProperty($key)", key=key)
    return root
