"""Reads the cluster. Nothing here writes to it."""
