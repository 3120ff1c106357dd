"""Queries that change the transaction graph, or write embeddings and scores to it."""
