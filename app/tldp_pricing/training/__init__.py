"""Model training: observations and sources, the in-process policies, and the jobs that write snapshots."""
