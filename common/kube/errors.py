"""The errors that callers tell apart. Each one's text is a single line meant for the user."""


class ApiError(Exception):
    """A request that did not succeed. `status` is 0 when the server gave no answer."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class NotFound(ApiError):
    """The object, or its kind, does not exist."""


class Conflict(ApiError):
    """The name is taken, or a precondition failed."""


class Forbidden(ApiError):
    """A permission is missing, or admission refused the request."""


class Expired(ApiError):
    """The server no longer has the resource version that was asked for."""


class Unavailable(ApiError):
    """No usable answer. A write may have landed all the same."""


class NotLeading(ApiError):
    """The write was not sent, because this process does not hold the Lease."""
