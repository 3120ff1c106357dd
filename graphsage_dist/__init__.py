"""Account and merchant embeddings from payments. `graphsage_dist.pipeline` has a function for each command."""
