"""The records that the other layers pass around. Nothing here has effects."""
