"""The Lightning training loop, its tasks, and its launch in this process or on Ray Train."""
