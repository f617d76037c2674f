"""What the agent keeps in its state folder: the ledger, and a lock for each volume."""
