"""Finds out whether a node can checkpoint and restore, before a job depends on it."""
