import asyncio
import time
from itertools import repeat

import pytest

from vidray.storage.retries import retry_call, retry_call_async


def create_operation(*errors):
    """Return a function that raises each of `errors` in turn, and then returns "result"."""
    pending_errors = list(errors)

    def run_operation():
        if pending_errors:
            raise pending_errors.pop(0)
        return "result"

    return run_operation


def test_retry_call_sleeps_once_per_failure():
    delays_seconds = []
    operation = create_operation(OSError(), OSError())
    assert retry_call(operation, OSError, [0, 2, 4], sleep=delays_seconds.append) == "result"
    assert delays_seconds == [0, 2]


def test_retry_call_raises_last_error_after_last_delay():
    with pytest.raises(OSError, match="second"):
        retry_call(create_operation(OSError("first"), OSError("second")), OSError, [0])


def test_retry_call_does_not_retry_other_error_types():
    with pytest.raises(KeyError):
        retry_call(create_operation(KeyError()), OSError, repeat(0))


def test_retry_call_stops_at_timeout(monkeypatch):
    delays_seconds = []
    monkeypatch.setattr(time, "monotonic", lambda: sum(delays_seconds))
    operation = create_operation(*[OSError()] * 10)
    with pytest.raises(OSError):
        retry_call(operation, OSError, repeat(2), timeout_seconds=5, sleep=delays_seconds.append)
    assert delays_seconds == [2, 2, 2]


def test_retry_call_async_retries_until_delays_are_exhausted():
    operation = create_operation(OSError(), OSError(), OSError())

    async def run_operation():
        return operation()

    with pytest.raises(OSError):
        asyncio.run(retry_call_async(run_operation, OSError, [0]))
    assert asyncio.run(retry_call_async(run_operation, OSError, [0])) == "result"
