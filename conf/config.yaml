# The default preset of each group. A preset holds only the values that differ from the defaults, which
# `graphsage-dist --help` lists.
defaults:
  - graphsage_dist_schema: null  # graphsage_dist.config.preset_loading selects the structured config here.
  - _self_
  - data: table
  - neo4j: local
  - graph: ingested
  - features: default
  - model: sage
  - train: default
  - cluster: auto
  - search: null
  - experiment: null
