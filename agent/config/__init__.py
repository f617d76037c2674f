"""The ConfigMap folder, from its bytes to validated settings."""
