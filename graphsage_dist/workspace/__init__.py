"""The workspace: the directory that holds a user's snapshots, runs and studies, and its optional shared storage."""
