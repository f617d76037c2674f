"""Observing the node: mounts, devices and what is on them. Nothing here writes."""
