"""Money-flow and motif features: pass-through, reciprocity, triangles, cycles, rank and their timing.

They are computed on one graph of all node types, whose edges are the payments of all edge types. `names.py` defines the
features, and `table.py` computes and caches them.
"""
