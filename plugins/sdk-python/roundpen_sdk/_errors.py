"""The SDK's exceptions."""


class HostError(Exception):
    """The host refused a call. Where a grant is missing, the message names it."""


class Retry(Exception):
    """A tracker's "retry later": the same records come again, after `after` seconds or more."""

    def __init__(self, cause: str, after: float | None = None) -> None:
        super().__init__(cause)
        self.after = after
