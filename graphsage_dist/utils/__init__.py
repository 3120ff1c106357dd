"""General-purpose helpers, with one module for each subject."""
