# Use Capital One's DeepTrax instead of GraphSAGE: skip-gram on random walks among merchants, and among accounts.
method: deeptrax
