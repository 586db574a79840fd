import pytest

from vidray.errors import VidrayError
from vidray_pipelines.cluster import nodes
from vidray_pipelines.cluster.failures import WorkerLostError, retry_on_worker_failure


@pytest.mark.parametrize(("progress_per_attempt", "expected_attempt_count"), [(0, 3), (1, 6)])
def test_retry_stops_only_after_failures_without_progress(
    monkeypatch, progress_per_attempt, expected_attempt_count
):
    monkeypatch.setattr(nodes, "run_on_other_nodes", lambda function: [])
    retry_flags = []

    def run_attempt(is_retry):
        retry_flags.append(is_retry)
        raise WorkerLostError() if len(retry_flags) < 6 else VidrayError("invalid input")

    with pytest.raises(VidrayError):
        retry_on_worker_failure(run_attempt, lambda: progress_per_attempt * len(retry_flags))
    assert retry_flags == [False] + [True] * (expected_attempt_count - 1)
