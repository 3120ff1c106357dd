"""Embedding versions, and the data-quality checks that a new version must pass."""
