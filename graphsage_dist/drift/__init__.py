"""Drift: how the embeddings of nodes change across a series of versions, which `refresh` and `backfill` create."""
