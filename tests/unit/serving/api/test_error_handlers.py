"""The status and the message of each kind of invalid request."""

import asyncio

import httpx
import pytest

from vidray_serving.api.error_handlers import create_error_response


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_status", "expected_message"),
    [
        ("POST", "videos/ID/ask", {}, 422, "question: Field required"),
        ("POST", "videos/ID/ask", {"question": " "}, 400, "question is empty"),
        ("POST", "videos/ID/ask", {"question": "a" * 2001}, 422, "at most 2000"),
        ("POST", "videos/ID/ask", {"question": "? " * 900}, 400, "reads at most 512"),
        ("POST", "videos/ID/ask", {"question": "a", "k": 0}, 422, "k: "),
        ("POST", "videos/ID/ask", {"question": "a", "selector": "best"}, 400, "uniform, topk"),
        ("POST", "videos/ID/ask", {"question": "a", "fusion": "early"}, 400, "Use mar or fid"),
        ("POST", "videos/ID/ask", {"question": "a", "video": "x"}, 422, "video: Extra"),
        ("POST", "videos/ID/ask", b'{"question": "\\ud800"}', 422, "unicode"),
        ("POST", "videos/ID/ask", b"{", 422, "not JSON"),
        pytest.param("POST", "search", b"[" * 100_000, 422, "nested too deeply", id="deep-array"),
        pytest.param(
            "POST", "chat/completions", b'{"a":' * 100_000, 422, "nested too deeply", id="deep-chat"
        ),
        pytest.param(
            "POST", "search", b'{"text":' + b"[" * 500 + b"]" * 500 + b"}", 422, "text: ", id="deep"
        ),
        pytest.param("POST", "search", b'{"top":' + b"9" * 9999 + b"}", 422, "digits", id="digits"),
        ("POST", "search", b'{"text": "\xff"}', 422, "not JSON"),
        ("POST", "search", {"text": "a", "\x1b[2J\x9b": 1}, 422, r"\x1b[2J\x9b: Extra"),
        ("POST", "search", {"text": "a" * 2001}, 422, "at most 2000"),
        ("POST", "videos/ID/ask", {"question": "a", "options": ["a" * 2001]}, 422, "at most 2000"),
        ("POST", "videos/ID/ask", {"question": "a", "options": ["a"] * 17}, 422, "at most 16"),
        (
            "POST",
            "chat/completions",
            {"messages": [{"role": "user", "content": "a" * 500_000}]},
            400,
            "the limit is 2000",
        ),
        (
            "POST",
            "chat/completions",
            {"messages": [{"role": "user"}], "options": ["a", "b"]},
            400,
            "options needs a question",
        ),
        ("POST", "videos/absent/ask", {"question": "a"}, 404, "no video 'absent'"),
        ("POST", "search", {"text": "a", "shortlist": 5}, 400, "shortlist does not apply"),
        ("POST", "search", {"text": "a", "top": -1}, 422, "top: "),
        ("POST", "search", {"text": "a" * 2**21}, 413, "limit is 1 MB"),
        ("POST", "videos", {"file": "/some/path.mp4"}, 422, "file: Field required"),
        ("GET", "videos/..%2Fvideos", None, 404, "no video"),
        ("GET", "videos/%00", None, 404, "no video"),
        ("GET", "files/%2E%2E", None, 404, "no video"),
        ("DELETE", "videos/other", None, 409, "read-only"),
        ("POST", "chat/completions", {"messages": [{"role": "user"}]}, 400, "No message has a"),
    ],
)
def test_invalid_request_returns_expected_status_and_message(
    client, video_id, method, path, body, expected_status, expected_message
):
    body_option = {"content": body} if isinstance(body, bytes) else {"json": body}
    url, headers = f"/v1/{path.replace('ID', video_id)}", {"Content-Type": "application/json"}
    response = client.request(method, url, headers=headers, **body_option)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]["message"]


def test_upload_returns_408_after_read_timeout(client, monkeypatch):
    monkeypatch.setattr("vidray_serving.api.limits.READ_TIMEOUT_SECONDS", 0.01)

    async def stream_partial_body():
        yield b"--b\r\n"
        await asyncio.Event().wait()

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    request = httpx.Request(
        "POST", f"{client.url}/v1/videos", headers=headers, content=stream_partial_body()
    )
    transport = httpx.ASGITransport(client.app)
    assert client.portal.call(transport.handle_async_request, request).status_code == 408


def test_error_response_redacts_credentials():
    response = create_error_response(400, "Cannot read s3://key:secret@bucket/store")
    assert b"Cannot read s3://bucket/store" in response.body
