"""Erase one node from Neo4j, the workspace and the shared storage."""
