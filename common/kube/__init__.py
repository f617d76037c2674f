"""Talking to the API server: the client, the watch cache, leader election, Events and the work queue."""
