"""Tests that need sockets: video URLs, fuzzed requests and the command's status request."""

from unittest.mock import Mock

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.command import run_command
from support.processes import wait_until
from support.serving import run_local_service
from support.serving_inputs import create_indexed_store
from support.web import create_response, run_web_server
from vidray.errors import StoreError
from vidray_serving.releases.release import ServedModel

# `EXCLUDED_OPERATIONS` would delete the shared video, or fill the indexer's queue.
EXCLUDED_OPERATIONS = ("DELETE /v1/videos/{video}", "POST /v1/videos")


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_text", "expected_connection_count"),
    [
        ({}, 403, "--allow-urls", 0),
        ({"allow_urls": True}, 400, "private address", 0),
        ({"allow_urls": True, "allow_private": True}, 200, "evidence", 1),
        ({"allow_urls": True, "allow_private": True, "uploads": False}, 403, "Uploads are", 0),
    ],
)
def test_chat_downloads_url_only_if_allowed(
    sevit_export,
    clip_directory,
    video_file,
    library,
    tmp_path,
    options,
    expected_status,
    expected_text,
    expected_connection_count,
):
    store_location = create_indexed_store(tmp_path / "store", {"a": video_file}, clip_directory)
    with (
        run_web_server() as server,
        run_local_service(
            model=sevit_export, store=store_location, library=library, **options
        ) as client,
    ):
        server.routes["/a.mp4"] = [create_response(video_file.read_bytes())]
        video_part = {"type": "video_url", "video_url": {"url": server.get_url("/a.mp4")}}
        body = {"messages": [{"role": "user", "content": [video_part]}]}
        response = client.post("/v1/chat/completions", json=body)
        assert (response.status_code, expected_text in response.text) == (expected_status, True)
        assert server.connection_count == expected_connection_count


def test_generated_requests_cause_no_server_error(sevit_export, video_file, library):
    status_codes = set()
    with run_local_service(
        model=sevit_export, library=library, refresh_seconds=30, use_socket=True
    ) as client:
        video_id = client.add_video(video_file)
        schema = schemathesis.openapi.from_url(f"{client.url}/openapi.json")
        for operation in (result.ok() for result in schema.get_all_operations()):
            generation_modes = schemathesis.GenerationMode
            strategies = [operation.as_strategy(generation_mode=mode) for mode in generation_modes]

            @settings(max_examples=10, suppress_health_check=list(HealthCheck))
            @given(st.one_of(strategies), st.booleans())
            def send_request(case, uses_existing_video):
                if uses_existing_video and "video" in case.path_parameters:
                    case.path_parameters["video"] = video_id
                status_codes.add(case.call().status_code)

            if operation.label not in EXCLUDED_OPERATIONS:
                send_request()
    assert {200, 404, 422} <= status_codes
    assert max(status_codes) < 500


def test_serve_command_prints_rollout_problem_without_credentials(
    sevit_export, library, monkeypatch, capsys
):
    error = StoreError("Cannot read s3://key:secret@bucket/store")
    monkeypatch.setenv("VIDRAY_API_KEY", "a key")
    with run_local_service(model=sevit_export, library=library, use_socket=True) as client:
        monkeypatch.setattr(ServedModel, "from_settings", Mock(side_effect=error))
        wait_until(lambda: client.service.rollout.error_message)
        monkeypatch.setattr("vidray_serving.start", lambda *_, **__: client.url)
        monkeypatch.setattr("signal.pause", Mock(side_effect=KeyboardInterrupt))
        assert "Serving at" in run_command("serve")[1]
    assert "the newest failed: Cannot read s3://bucket/store" in capsys.readouterr().err
