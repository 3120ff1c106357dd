# Use SAGEConv with the mean aggregator, which runs on the optimised kernels.
{}
