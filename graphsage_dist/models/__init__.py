"""The GraphSAGE model, its losses, and the metrics of link prediction and ranking."""
