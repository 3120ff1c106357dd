"""The HTTP API for embeddings, similar nodes, fraud scores and explanations, also for new nodes. Start at api.py."""
