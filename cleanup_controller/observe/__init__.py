"""Watches the cluster and turns it into facts about one PV. Nothing here writes to the API."""
