"""Every write of the controller, with the last checks before it."""
