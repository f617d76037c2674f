"""What the agent reads from the API server."""
