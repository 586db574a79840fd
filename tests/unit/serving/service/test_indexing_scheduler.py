"""Server errors leave an upload pending; repeated other errors mark it as failed."""

import asyncio
import errno
import os
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import RayTaskError

from support.serving import create_local_backend
from vidray.errors import ModelError
from vidray_serving.errors import UnavailableError
from vidray_serving.metrics import Metrics
from vidray_serving.ray_backend import DeployedStage
from vidray_serving.service.backend import StageQueue
from vidray_serving.service.indexing_scheduler import MAX_ATTEMPTS, IndexingScheduler


@pytest.fixture
def upload(release, video_paths):
    with video_paths[0].open("rb") as content:
        return release.library.add_upload(content, "a.mp4")


def create_scheduler(indexer_stage):
    return IndexingScheduler(StageQueue("indexer", indexer_stage, 8, Metrics()))


def assert_upload_stays_pending(indexer_stage, release, upload, expected_message):
    scheduler = create_scheduler(indexer_stage)
    for _ in range(MAX_ATTEMPTS):
        with pytest.raises(UnavailableError, match=f"1 uploads are waiting.*{expected_message}"):
            asyncio.run(scheduler.index_backlog(release))
    assert upload.get_outcome(release.library_key) is None


def test_scheduler_keeps_upload_pending_if_replica_disk_is_full(release, upload):
    disk_full_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    error = RayTaskError(
        "index", "", disk_full_error, "title", 1, "127.0.0.1"
    ).as_instanceof_cause()
    deployment_handle = SimpleNamespace(
        index_upload=SimpleNamespace(remote=AsyncMock(side_effect=error))
    )
    assert_upload_stays_pending(DeployedStage(deployment_handle), release, upload, "No space")


@pytest.mark.parametrize("error", [ModelError("Cannot load it"), RuntimeError("out of memory")])
def test_scheduler_keeps_upload_pending_if_model_fails_to_load(release, upload, error, monkeypatch):
    monkeypatch.setattr("vidray_serving.workers.indexer.load_encoder", Mock(side_effect=error))
    assert_upload_stays_pending(create_local_backend().indexer, release, upload, "Cannot load")


def test_scheduler_fails_upload_after_max_attempts(release, upload):
    scheduler = create_scheduler(SimpleNamespace(call_replica=AsyncMock(side_effect=TypeError)))
    for _ in range(MAX_ATTEMPTS):
        assert upload.get_outcome(release.library_key) is None
        assert asyncio.run(scheduler.index_backlog(release))
    assert "failed 3 times" in upload.get_outcome(release.library_key).reason
