import time

from vidray_pipelines.ingest.hosts import HostLimiter
from vidray_pipelines.ingest.options import DownloadPolicy


def test_host_limiter_expires_unreleased_permit(monkeypatch):
    limiter = HostLimiter(DownloadPolicy(per_host=1, deadline_seconds=30, timeout_seconds=30))
    assert limiter.acquire_permit("a") is not None
    assert limiter.acquire_permit("a") is None
    assert limiter.acquire_permit("b") is not None
    expiry_time = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: expiry_time)
    assert limiter.acquire_permit("a") is not None
