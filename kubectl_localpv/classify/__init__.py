"""Says what state things are in, what fits where, and what would help. Nothing here has effects."""
