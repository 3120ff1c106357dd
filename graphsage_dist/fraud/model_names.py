"""The names of a study's tree models, as stored and reported. Each has the features of the one before, and more."""

TABULAR_MODEL = "tabular"
NEIGHBOR_MODEL = "+ neighbour averages"
FLOW_MODEL = "+ money flows"
EMBEDDING_MODEL = "+ embeddings"
GNN_MODEL = "+ supervised GNN"
MODELS_BY_SETTING = {  # the values of fraud.model, except for auto
    "tabular": TABULAR_MODEL,
    "neighbours": NEIGHBOR_MODEL,
    "flows": FLOW_MODEL,
    "embeddings": EMBEDDING_MODEL,
    "gnn": GNN_MODEL,
}
