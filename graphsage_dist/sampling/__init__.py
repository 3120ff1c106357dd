"""The neighbor sampler, and the graph backends that it reads: in one process, or partitioned over Ray actors."""
