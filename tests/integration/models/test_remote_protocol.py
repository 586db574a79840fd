"""The remote generator's requests and error handling, with scripted servers on loopback."""

import base64
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.generators import configure_requests, create_request, generate_texts
from vidray.errors import ModelError
from vidray.models.generators import (
    get_generator_class,
    load_generator,
    load_trainable_generator,
    remote,
)


def build_completion(text, finish_reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request_bytes = self.rfile.read(int(self.headers.get("content-length", 0)))
        request_body = json.loads(request_bytes) if request_bytes else None
        self.server.requests.append((self.path, self.headers, request_body))
        status_code, response_body = self.server.create_response(request_body)
        response_bytes = (
            response_body
            if isinstance(response_body, bytes)
            else json.dumps(response_body).encode()
        )
        self.send_response(status_code)
        self.send_header(
            "content-type", "text/html" if response_bytes[:1] == b"<" else "application/json"
        )
        self.send_header("content-length", str(len(response_bytes)))
        self.send_header("location", "/elsewhere")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(response_bytes)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted_server(monkeypatch):
    for variable_name in ("VIDRAY_ENDPOINT_KEY", "VIDRAY_ENDPOINT_TIMEOUT"):
        monkeypatch.delenv(variable_name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as scripted_server:
        scripted_server.url = f"http://127.0.0.1:{scripted_server.server_port}/v1"
        scripted_server.requests = []
        scripted_server.create_response = lambda body: (200, build_completion(" A dog.\n"))
        threading.Thread(target=scripted_server.serve_forever, args=[0.01]).start()
        yield scripted_server
        scripted_server.shutdown()


def request_answers(endpoint_name, *requests):
    return generate_texts(load_generator(endpoint_name), requests or [create_request("who?", 1)])


def test_request_contains_timestamped_frames_and_question(scripted_server):
    request = create_request("who is it?", 3)
    assert request_answers(f"{scripted_server.url}/#org/model", request) == ["A dog."]
    [(path, _, request_body)] = scripted_server.requests
    assert (path, request_body["model"], request_body["temperature"]) == (
        "/v1/chat/completions",
        "org/model",
        0,
    )
    content_parts = request_body["messages"][0]["content"]
    for frame_index, (text_part, image_part) in enumerate(
        zip(content_parts[1:-1:2], content_parts[2::2], strict=True)
    ):
        assert f"00:0{frame_index}" in text_part["text"]
        assert (
            base64.b64decode(image_part["image_url"]["url"].split(",")[1])
            == request.jpegs[frame_index]
        )
    assert "who is it?" in content_parts[-1]["text"]


def test_requests_have_bounded_concurrency_and_ordered_results(scripted_server, monkeypatch):
    monkeypatch.setattr(remote, "MAX_CONCURRENT_REQUESTS", 3)
    barrier, active_requests, concurrency_samples = threading.Barrier(3, timeout=20), [], []

    def echo_question(body):
        active_requests.append(body)
        barrier.wait()
        time.sleep(0.05)
        concurrency_samples.append(len(active_requests))
        active_requests.remove(body)
        return 200, build_completion(body["messages"][0]["content"][-1]["text"].split()[0])

    scripted_server.create_response = echo_question
    questions = [f"q{index}" for index in range(9)]
    assert (
        request_answers(
            f"{scripted_server.url}#m", *(create_request(question, 1) for question in questions)
        )
        == questions
    )
    assert max(concurrency_samples) == 3


@pytest.mark.parametrize("api_key", [None, "ours"])
def test_request_sends_only_vidray_api_key(scripted_server, monkeypatch, api_key):
    for variable_suffix in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{variable_suffix}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\nX-Team: private")
    if api_key:
        monkeypatch.setenv("VIDRAY_ENDPOINT_KEY", api_key)
    scripted_server.create_response = lambda body: (
        200,
        build_completion("yes") if body else {"data": [{"id": "only"}]},
    )
    request_answers(scripted_server.url)
    assert scripted_server.requests[-1][2]["model"] == "only"
    for _, headers, _ in scripted_server.requests:
        assert "private" not in str(headers)
        assert headers["authorization"] == (api_key and f"Bearer {api_key}")


@pytest.mark.parametrize(("model_names", "expected_listing"), [(["b", "a"], "a, b"), ([], "none")])
def test_missing_model_name_error_lists_served_models(
    scripted_server, model_names, expected_listing
):
    scripted_server.create_response = lambda body: (
        200,
        {"data": [{"id": model_name} for model_name in model_names]},
    )
    with pytest.raises(ModelError, match=f"#MODEL. The server lists: {expected_listing}"):
        request_answers(scripted_server.url)


@pytest.mark.parametrize(
    "endpoint_name",
    [
        "http://me:secret@127.0.0.1/v1#m",
        "http://me:se/cret@127.0.0.1/v1",
        "http://127.0.0.1/v1?key=secret",
        "http://127.0.0.1:secret/v1",
        "http:///v1",
    ],
)
def test_invalid_endpoint_error_omits_credentials(endpoint_name):
    with pytest.raises(ModelError) as error_info:
        get_generator_class(endpoint_name)
    assert "cret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("status_code", "response_body", "expected_message"),
    [
        (400, {"error": {"message": "too many images"}}, "400: too many images"),
        (401, {"error": {"message": "bad key ours"}}, r"bad key \*\*\*. Check VIDRAY_ENDPOINT_KEY"),
        (404, {"detail": "Not Found"}, "404: Not Found.*ends in /v1"),
        (307, b"", "307"),
        (429, {}, "429"),
        (502, b"<html>Bad\ngateway</html>", "502: <html>Bad gateway"),
        (200, build_completion(None, "length"), "empty reply.*length"),
        (200, build_completion(" \n"), "empty reply"),
        (200, build_completion(["a"]), "malformed"),
        (200, {"choices": []}, "malformed"),
        (200, {}, "malformed"),
        (200, b"{cut", "malformed"),
        (200, b"", "malformed"),
        (200, b"<html>Welcome</html>", "malformed"),
    ],
)
def test_invalid_response_error_names_cause(
    scripted_server, monkeypatch, status_code, response_body, expected_message
):
    monkeypatch.setenv("VIDRAY_ENDPOINT_KEY", "ours")
    scripted_server.create_response = lambda body: (status_code, response_body)
    with pytest.raises(ModelError, match=expected_message):
        request_answers(f"{scripted_server.url}#m")
    assert {path for path, _, _ in scripted_server.requests} == {"/v1/chat/completions"}


def test_endpoint_retries_transient_errors(scripted_server):
    scripted_server.create_response = lambda body: (
        503 if len(scripted_server.requests) < 3 else 200,
        build_completion("yes"),
    )
    assert request_answers(f"{scripted_server.url}#m") == ["yes"]


@pytest.mark.parametrize(
    ("is_listening", "expected_message"),
    [(True, "timed out after 0.2 s.*VIDRAY_ENDPOINT_TIMEOUT"), (False, "Cannot connect.*refused")],
)
def test_endpoint_reports_timeout_and_refused_connection(
    monkeypatch, is_listening, expected_message
):
    monkeypatch.setenv("VIDRAY_ENDPOINT_TIMEOUT", "0.2")
    monkeypatch.setattr(remote, "MAX_RETRIES", 0)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        with pytest.raises(ModelError, match=expected_message):
            request_answers(f"http://127.0.0.1:{server_socket.getsockname()[1]}/v1#m")


@pytest.mark.parametrize(
    ("variable_suffix", "invalid_value"),
    [("TIMEOUT", "soon"), ("TIMEOUT", "0"), ("TIMEOUT", "nan"), ("KEY", "two\nlines")],
)
def test_endpoint_rejects_invalid_environment_variables(
    scripted_server, monkeypatch, variable_suffix, invalid_value
):
    monkeypatch.setenv(f"VIDRAY_ENDPOINT_{variable_suffix}", invalid_value)
    with pytest.raises(ModelError, match=f"VIDRAY_ENDPOINT_{variable_suffix}"):
        request_answers(f"{scripted_server.url}#m")


def test_remote_generator_rejects_training(scripted_server):
    with pytest.raises(ModelError, match="can only answer"):
        load_trainable_generator(f"{scripted_server.url}#m")


def test_remote_generator_rejects_other_fusions_before_sending(scripted_server):
    requests = configure_requests([create_request("who?", 1)], fusion="mar")
    with pytest.raises(ModelError, match="Use early"):
        request_answers(f"{scripted_server.url}#m", *requests)
    assert scripted_server.requests == []


def test_multiple_choice_returns_matching_option_or_reply(scripted_server):
    requests = [
        create_request("who?", 1, options=options) for options in (["cat", "dog"], ["cow", "hen"])
    ]
    assert request_answers(f"{scripted_server.url}#m", *requests) == ["dog", "A dog."]


def test_endpoint_generator_imports_neither_torch_nor_transformers():
    script_source = (
        f"import sys, {remote.__name__}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script_source], check=True)
