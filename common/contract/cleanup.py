"""The values of the `cleanup` annotation, with which an operator steers the cleanup controller."""

APPROVED = "approved"  # On a PV, this lifts the brake.
NEVER = "never"  # On a PV or its claim, this keeps both.


def opts_out(value: str) -> bool:
    """A misspelt "never" must not cost a claim, so every value but "approved" opts out."""
    return value not in ("", APPROVED)
