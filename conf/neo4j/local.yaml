# Run a local Neo4j server in the workspace.
{}
