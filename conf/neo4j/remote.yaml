# Connect to the Neo4j server whose address is in the environment variable NEO4J_URI.
uri: ${oc.env:NEO4J_URI}
