"""List the stored runs, and delete those that are no longer needed."""
