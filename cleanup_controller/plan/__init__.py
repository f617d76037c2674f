"""Names the situation of one PV, and says what to do about it. Nothing here has effects."""
