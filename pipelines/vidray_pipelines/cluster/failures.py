"""Distinguishing user errors from dead workers, and retrying after a worker dies."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from vidray.errors import VidrayError
from vidray.storage.retries import retry_call

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
MAX_CONSECUTIVE_WORKER_FAILURES = 3
COLLECTIVE_ERROR_MARKERS = ("gloo/transport", "ncclRemoteError", "ncclSystemError")
"""Substrings of the errors that surviving workers raise, often before Ray detects a dead one."""


class WorkerLostError(VidrayError):
    """A worker or its node died."""


class StallError(VidrayError):
    """A job made no progress within Ray Data's no-progress timeout."""

    @classmethod
    def from_timeout(cls, cause: str, timeout_seconds: float) -> Self:
        """Create an error whose message has `cause`, `timeout_seconds` and an error hint."""
        return cls(
            f"{cause} for {timeout_seconds:g} seconds. Check that the cluster has free CPUs and "
            "GPUs and that the store is reachable, then run the command again. To wait longer, "
            "set RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S to a number of seconds."
        )


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """Re-raise a worker's `VidrayError` without Ray's wrappers, or a `WorkerLostError`."""
    try:
        yield
    except Exception as error:
        user_error = _find_innermost_user_error(error, set()) or _create_worker_lost_error(error)
        if user_error is None or user_error is error:
            raise
        raise user_error from None


def retry_on_worker_failure(
    run_attempt: Callable[[bool], Result], get_progress: Callable[[], int]
) -> Result:
    """Call `run_attempt(is_retry)`, which resumes the remaining work, until no worker dies.

    Raise after `MAX_CONSECUTIVE_WORKER_FAILURES` failures with no change in `get_progress()`.
    """
    initial_progress, failure_count = 0, 0

    def run_next_attempt() -> Result:
        nonlocal initial_progress
        initial_progress = get_progress()
        with unwrap_worker_errors():
            return run_attempt(failure_count > 0)

    def get_retry_delay() -> float | None:
        nonlocal failure_count
        failure_count = failure_count + 1 if get_progress() == initial_progress else 1
        return 0 if failure_count < MAX_CONSECUTIVE_WORKER_FAILURES else None

    def wait_for_dead_nodes(delay_seconds: float) -> None:
        from vidray_pipelines.cluster.nodes import run_on_other_nodes

        logger.warning("A worker or its node was lost. Resuming from the saved work.")
        # Until Ray marks a lost node as dead, a new allocation would include its resources.
        run_on_other_nodes(lambda: None)

    delays_seconds = iter(get_retry_delay, None)
    return retry_call(run_next_attempt, WorkerLostError, delays_seconds, sleep=wait_for_dead_nodes)


def _create_worker_lost_error(error: Exception) -> WorkerLostError | None:
    if not (ray := sys.modules.get("ray")):
        return None
    fatal_error_types = (
        ray.exceptions.OutOfMemoryError,
        ray.exceptions.RayActorError,
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.ObjectLostError,
    )
    for failure in (error, *getattr(error, "worker_failures", {}).values()):
        cause = getattr(failure, "health_check_failure", failure)
        is_collective_error = any(marker in str(cause) for marker in COLLECTIVE_ERROR_MARKERS)
        if isinstance(cause, fatal_error_types) or is_collective_error:
            return WorkerLostError(
                "Workers died repeatedly, most often from lack of memory: try fewer workers, a "
                f"lower k or a lower micro_batch_size. Ray reports: {cause}"
            )
    return None


def _find_innermost_user_error(error: object, visited_ids: set[int]) -> VidrayError | None:
    if not isinstance(error, BaseException) or id(error) in visited_ids:
        return None
    visited_ids.add(id(error))
    nested_errors = [
        getattr(error, "cause", None),
        *getattr(error, "worker_failures", {}).values(),
        *getattr(error, "args", ()),
    ]
    if not isinstance(error, VidrayError):
        nested_errors += [error.__cause__, error.__context__]
    for nested_error in nested_errors:
        if user_error := _find_innermost_user_error(nested_error, visited_ids):
            return user_error
    return error if isinstance(error, VidrayError) else None
