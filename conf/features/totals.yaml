# @package _global_
# Use only the aggregate features, which describe a node's behaviour but not its position in the graph.
features:
  sketch_width: 0
  flows: false
model:
  behaviour_dimensions: 0
