"""`explain`: why a volume or a claim is stuck, and the command that mends it."""
