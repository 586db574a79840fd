"""Per-host limits on downloads: the number of concurrent requests, and `Retry-After` pauses."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from vidray_pipelines.ingest.options import DownloadPolicy

MIN_POLL_SECONDS = 0.01
MAX_POLL_SECONDS = 1.0


class HostLimiter:
    """Issues `policy.per_host` permits per host. Permits expire, in case a worker crashes."""

    def __init__(self, policy: DownloadPolicy) -> None:
        self._max_permit_count = policy.per_host
        self._permit_lifetime_seconds = policy.deadline_seconds + policy.timeout_seconds
        self._permit_expiry_times: dict[str, dict[int, float]] = {}
        self._resume_times: dict[str, float] = {}
        self._permit_ids = count()
        self._lock = threading.Lock()

    def acquire_permit(self, host: str) -> int | None:
        """Return a permit id, or None if `host` is paused or has `policy.per_host` permits."""
        with self._lock:
            current_time = time.monotonic()
            if current_time < self._resume_times.get(host, current_time):
                return None
            permits = self._permit_expiry_times[host] = {
                permit_id: expiry_time
                for permit_id, expiry_time in self._permit_expiry_times.get(host, {}).items()
                if expiry_time > current_time
            }
            if len(permits) >= self._max_permit_count:
                return None
            permit_id = next(self._permit_ids)
            permits[permit_id] = current_time + self._permit_lifetime_seconds
            return permit_id

    def release_permit(self, host: str, permit_id: int) -> None:
        with self._lock:
            permits = self._permit_expiry_times.get(host, {})
            permits.pop(permit_id, None)
            if not permits:
                self._permit_expiry_times.pop(host, None)

    def pause_host(self, host: str, pause_seconds: float) -> None:
        with self._lock:
            resume_time = time.monotonic() + pause_seconds
            self._resume_times[host] = max(resume_time, self._resume_times.get(host, resume_time))


class SharedHostLimiter:
    """A `HostLimiter` shared by all Ray workers through an actor, which uses an extra process."""

    def __init__(self, policy: DownloadPolicy) -> None:
        import ray

        actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(HostLimiter)
        self._actor = actor_class.remote(policy)

    def acquire_permit(self, host: str) -> int | None:
        import ray

        return ray.get(self._actor.acquire_permit.remote(host))

    def release_permit(self, host: str, permit_id: int) -> None:
        self._actor.release_permit.remote(host, permit_id)

    def pause_host(self, host: str, pause_seconds: float) -> None:
        self._actor.pause_host.remote(host, pause_seconds)


Limiter = HostLimiter | SharedHostLimiter


@contextmanager
def acquire_host_permit(limiter: Limiter, host: str, stop_event: threading.Event) -> Iterator[None]:
    """Hold a permit for `host`. Raise `InterruptedError` if `stop_event` is set while waiting."""
    delay_seconds = MIN_POLL_SECONDS
    while (permit_id := limiter.acquire_permit(host)) is None:
        if stop_event.wait(delay_seconds):
            raise InterruptedError
        # Back off, because thousands of threads may poll the same actor for one host.
        delay_seconds = min(1.3 * delay_seconds, MAX_POLL_SECONDS)
    try:
        yield
    finally:
        limiter.release_permit(host, permit_id)
