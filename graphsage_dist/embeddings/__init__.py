"""Stored embeddings, and exact similarity search in them."""
