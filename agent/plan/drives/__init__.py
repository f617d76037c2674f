"""The inventory of drives. Nothing here has effects.

Before the volumes are planned, naming.py finds each drive's record, requests.py takes in what an operator asks of it,
and health.py what it says of itself. Afterwards usage.py sees what is on it, writers.py whether it is this
installation's to describe, and status.py names its state and decides whether it is to be erased.
"""
