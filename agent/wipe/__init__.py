"""The only code that destroys data, and the checks that stand before it."""
