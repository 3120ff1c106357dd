# Use the graph that `ingest` writes. For an existing graph, `inspect neo4j.uri=URI` proposes a preset.
{}
