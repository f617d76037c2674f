"""What the agent reads from the API server, the recovery key's Secret, and when a failed request is made again."""
