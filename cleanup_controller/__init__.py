"""local-volume-node-cleanup: deletes the claims and PVs of Nodes that are gone."""
