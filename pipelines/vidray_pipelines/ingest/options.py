"""The timeouts and download limits of an ingest."""

from dataclasses import dataclass

from vidray.runtime.limits import (
    MAX_RETRIES,
    MAX_TIMEOUT_SECONDS,
    MAX_WORKERS,
    validate_integer,
    validate_positive_number,
)


@dataclass(frozen=True)
class DownloadPolicy:
    """Limits on the HTTP downloads of a source's URLs."""

    allow_private: bool = False
    """Whether a URL may resolve to a non-public address, such as a loopback or LAN address."""
    max_bytes: int = 1024 * 2**20
    per_host: int = 8
    """The maximum number of concurrent requests to one host, across all workers."""
    timeout_seconds: float = 30.0
    """The timeout for connecting and for each read."""
    deadline_seconds: float = 900.0
    """The maximum duration of one request."""
    retries: int = 3
    backoff_seconds: float = 0.5
    """The delay before the first retry. It doubles with each retry."""
    max_retry_after_seconds: float = 120.0
    """A `Retry-After` above `max_retry_after_seconds` prevents a retry in this run."""

    def __post_init__(self) -> None:
        validate_integer("per_host", self.per_host, 1, MAX_WORKERS)
        validate_integer("retries", self.retries, 0, MAX_RETRIES)
        validate_positive_number("timeout_seconds", self.timeout_seconds, MAX_TIMEOUT_SECONDS)
