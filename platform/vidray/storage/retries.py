"""Retrying an operation after transient errors, with backoff and a timeout."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from vidray.storage.locations import redact_credentials

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
ErrorTypes = type[Exception] | tuple[type[Exception], ...]


def retry_call(
    operation: Callable[[], Result],
    error_types: ErrorTypes,
    delays_seconds: Iterable[float],
    *,
    timeout_seconds: float = math.inf,
    sleep: Callable[[float], object] | None = None,
) -> Result:
    """Call `operation`, and retry after each of `delays_seconds` while it raises `error_types`.

    The last error is raised once `delays_seconds` is exhausted or `timeout_seconds` have elapsed.
    One delay is consumed per failure. `sleep` replaces `time.sleep`, and may raise to cancel.
    """
    delay_iterator, deadline = iter(delays_seconds), time.monotonic() + timeout_seconds
    while True:
        try:
            return operation()
        except error_types as error:
            delay_seconds = _get_delay_or_raise(error, delay_iterator, deadline)
        (sleep or time.sleep)(delay_seconds)


async def retry_call_async(
    operation: Callable[[], Awaitable[Result]],
    error_types: ErrorTypes,
    delays_seconds: Iterable[float],
) -> Result:
    """Await `operation()`, retrying `error_types` after `delays_seconds` as `retry_call` does."""
    import asyncio

    delay_iterator = iter(delays_seconds)
    while True:
        try:
            return await operation()
        except error_types as error:
            delay_seconds = _get_delay_or_raise(error, delay_iterator, math.inf)
        await asyncio.sleep(delay_seconds)


def _get_delay_or_raise(
    error: Exception, delay_iterator: Iterator[float], deadline: float
) -> float:
    if time.monotonic() > deadline or (delay_seconds := next(delay_iterator, None)) is None:
        raise error
    logger.info("Retrying in %.1f s after: %s", delay_seconds, redact_credentials(str(error)))
    return delay_seconds
