"""Transient videos, and the service without uploads."""

import asyncio
import threading

import pytest

import vidray
from support.client import QUESTIONS, is_same_answer
from support.serving import create_local_backend, run_local_service
from vidray_serving import ServeSettings
from vidray_serving.library import Upload
from vidray_serving.service.service import Service


def test_transient_video_is_deleted_off_event_loop_after_cancellation(release, monkeypatch):
    delete_files, deleting_threads = Upload.delete_files, []

    def record_thread_and_delete_files(upload):
        deleting_threads.append(threading.current_thread())
        delete_files(upload)

    monkeypatch.setattr(Upload, "delete_files", record_thread_and_delete_files)
    service = Service(ServeSettings(library=str(release.library.directory)), create_local_backend())

    async def index_video_with_timeout():
        video_context = service.index_transient_video(release, lambda _: asyncio.Event().wait())
        async with asyncio.timeout(0), video_context:
            pass

    with pytest.raises(TimeoutError):
        asyncio.run(index_video_with_timeout())
    assert deleting_threads != [threading.current_thread()]
    assert not list(release.library.get_path("scratch").iterdir())


def test_service_without_uploads_serves_store_and_creates_no_library(
    sevit_export, store_location, video_paths, tmp_path
):
    def post_chat_completion(url):
        message = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}
        return client.post("/v1/chat/completions", json={"messages": [message]})

    options = {"library": tmp_path / "library", "allow_urls": True, "uploads": False}
    expected_answer = vidray.ask(video_paths[2], QUESTIONS[0], model=sevit_export)
    with run_local_service(model=sevit_export, store=store_location, **options) as client:
        assert is_same_answer(client.ask_question("other"), expected_answer)
        assert client.get_searchable_ids() == {"directory/a clip?", "other"}
        assert client.describe_service()["uploads"] is False
        for path in ("/healthz", "/metrics", "/v1/videos", "/v1/frames/other"):
            assert client.get(path).status_code == 200
        assert post_chat_completion("other").status_code == 200
        for response in (
            client.post("/v1/videos", files={"file": ("a.mp4", video_paths[0].read_bytes())}),
            post_chat_completion("data:video/mp4;base64,AAAA"),
        ):
            assert (response.status_code, "Uploads are disabled" in response.text) == (403, True)
        assert client.delete("/v1/videos/other").status_code == 409
        assert client.get(f"/v1/videos/{'0' * 28}").status_code == 404
    assert not (tmp_path / "library").exists()


def test_service_without_uploads_creates_no_default_library(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path))
    Service(ServeSettings(store="store", uploads=False), create_local_backend())
    assert not (tmp_path / "library").exists()
