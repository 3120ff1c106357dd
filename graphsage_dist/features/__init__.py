"""Node features: transaction aggregates, encoded attributes and the positional encoding."""
