"""The records that the other layers pass cluster. Nothing here has effects."""
