"""Planning: pure functions from what was observed to what to record and do."""
