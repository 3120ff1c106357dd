# @package _global_
# Read NVIDIA's Financial Fraud Training layout. Its columns are preprocessed features, so the model uses all of them
# and an export writes them unchanged.
data:
  _target_: graphsage_dist.loaders.nvidia.NvidiaFolder
features:
  attributes: ["*"]
  transactions: ["*"]
export:
  raw: true
