"""What the programs share: the API client, caches, election and process plumbing."""
