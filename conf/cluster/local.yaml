# Train in this process, without Ray.
engine: local
