"""The remote generator with a tiny model behind `transformers serve` on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support.generators import configure_requests, create_request, generate_texts, get_tiny_model
from support.processes import allocate_port, wait_for_server
from vidray.errors import ModelError
from vidray.models.generators import load_generator

STARTUP_TIMEOUT_SECONDS = 180


@pytest.fixture(scope="module")
def model_directory():
    return get_tiny_model("llava")


@pytest.fixture(scope="module")
def endpoint_url(model_directory, tmp_path_factory):
    port, server_directory = allocate_port(), tmp_path_factory.mktemp("server")
    base_url, log_path = f"http://127.0.0.1:{port}", server_directory / "log"
    command = [Path(sys.executable).with_name("transformers"), "serve", model_directory]
    with log_path.open("w") as log_file:
        server_process = subprocess.Popen(
            [*command, "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(server_directory)},
            stdout=log_file,
            stderr=log_file,
        )
    try:
        wait_for_server(
            server_process, lambda: is_server_healthy(base_url), log_path, STARTUP_TIMEOUT_SECONDS
        )
        yield f"{base_url}/v1"
    finally:
        server_process.kill()
        server_process.wait()


def is_server_healthy(base_url):
    try:
        return httpx.get(f"{base_url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("is_caption", [False, True])
def test_remote_answers_match_local_greedy_decoding(model_directory, endpoint_url, is_caption):
    requests = [
        create_request("what is it?", frame_count, seed=frame_count, is_caption=is_caption)
        for frame_count in (1, 2, 3)
    ]
    requests = configure_requests(requests, beams=1, no_repeat_ngram=0)
    expected_texts = generate_texts(load_generator(model_directory), requests)
    assert len(set(expected_texts)) > 1
    remote_generator = load_generator(f"{endpoint_url}#{model_directory}")
    assert generate_texts(remote_generator, requests) == expected_texts


def test_remote_generator_defaults_to_only_served_model(model_directory, endpoint_url):
    assert load_generator(endpoint_url).served_model == model_directory


def test_remote_generator_reports_server_errors(model_directory, endpoint_url):
    for endpoint_name, expected_message in [
        (f"{endpoint_url}#other", "replied 4.*other"),
        (f"{endpoint_url}/x#{model_directory}", "404"),
    ]:
        with pytest.raises(ModelError, match=expected_message):
            load_generator(endpoint_name).generate_answers([create_request("who?", 1)])


def test_remote_generator_times_out(model_directory, endpoint_url, monkeypatch):
    monkeypatch.setenv("VIDRAY_ENDPOINT_TIMEOUT", "0.005")
    requests = configure_requests([create_request("who?", 8)], max_output_tokens=64)
    with pytest.raises(ModelError, match="timed out"):
        load_generator(f"{endpoint_url}#{model_directory}").generate_answers(requests)
