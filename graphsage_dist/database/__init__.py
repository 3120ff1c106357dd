"""All access to Neo4j. No other package imports the driver or contains Cypher."""
