"""What stops a request. No message holds a key."""

from dedup import DedupError


class RequestError(DedupError):
    """A request that got no usable answer."""


class StatusError(RequestError):
    """The server turned this request down, and not for its key, its rate or its address."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
