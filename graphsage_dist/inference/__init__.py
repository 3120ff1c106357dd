"""Compute exact embeddings of all nodes from a trained model."""
