"""Hydra presets. The defaults themselves are in `graphsage_dist.config`."""
