# Use each node's aggregate features and the sketch, which encodes its position in the graph.
{}
