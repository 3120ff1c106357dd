"""The graph on disk: snapshots of its transactions, views of them up to a cutoff time, and their adjacency lists."""
