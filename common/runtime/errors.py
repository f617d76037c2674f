"""The error that ends a program with one line and no traceback."""


class UsageError(Exception):
    """A flag, file or setting that the user has to correct."""
