# @package _global_
# Follow NatWest's published recipe: the mean aggregator, uniform sampling at every hop, uniform negatives that are
# not edges, the GraphSAGE paper's loss and 32 dimensions. The recipe's fan-out is not known, so the fan-out and the
# 20 negatives come from the GraphSAGE paper.
features:
  sketch_width: 0
  flows: false
model:
  behaviour_dimensions: 0
  activity_share: 0
  type_share: 0
  num_neighbors: [25, 10]
  exact_outer_hop: false
  dropout: 0
train:
  loss: logistic
  negatives: 20
  # 1 averages the loss over the negatives. With their sum, the model separates the node types and learns little else.
  uniform_weight: 1
  hide_edges: false
  averaging: 0
