"""One module for each command. Only this package and `sweeps` take the whole `Config` or build a `Workspace`."""
