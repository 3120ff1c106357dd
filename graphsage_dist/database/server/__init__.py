"""Download, start and stop a workspace's own Neo4j server."""
