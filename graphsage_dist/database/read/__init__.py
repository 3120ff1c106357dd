"""Queries that read the transaction graph."""
