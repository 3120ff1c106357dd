# Use graph attention. This preset shows how to replace SAGEConv by any PyG convolution.
method: sage
conv:
  _target_: torch_geometric.nn.GATv2Conv
  add_self_loops: false
  residual: true
