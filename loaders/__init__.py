"""Implementations of `graphsage_dist.source.Source`: `table`, `nvidia` and `synthetic`."""
