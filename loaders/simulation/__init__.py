"""The generator of the synthetic bank."""
