"""`vidray serve` as a process with embedded Ray: overwriting its model, and SIGTERM."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.client import Client
from support.processes import find_processes, wait_for_server, wait_until


def is_process_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def server_process(sevit_export, tmp_path):
    model_directory = shutil.copytree(sevit_export, tmp_path / "model")
    command = [sys.executable, "-m", "vidray_jobs", "serve", "--port=0", "--json"]
    command += [f"--model={model_directory}", f"--library={tmp_path / 'library'}"]
    with (tmp_path / "stdout").open("w") as stdout, (tmp_path / "stderr").open("w") as stderr:
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
    yield process
    if process.poll() is None:
        process.kill()


def assert_clean_exit(server_process, stderr_path, send_first_signal):
    descendant_processes = server_process.children(recursive=True)
    initial_output = stderr_path.read_text()
    send_first_signal()
    # Further signals arrive during each stage of the shutdown.
    deadline = time.monotonic() + 120
    while server_process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
        os.kill(server_process.pid, signal.SIGTERM)
    assert stderr_path.read_text() == initial_output
    assert server_process.returncode == 128 + signal.SIGTERM
    wait_until(
        lambda: not any(map(is_process_alive, descendant_processes)),
        describe_failure=lambda: [
            process.cmdline() for process in descendant_processes if is_process_alive(process)
        ],
    )


def test_service_survives_overwritten_model_and_stops_on_sigterm(
    server_process, video_file, tmp_path
):
    wait_for_server(server_process, (tmp_path / "stdout").read_text, tmp_path / "stderr", 400)
    with Client(json.loads((tmp_path / "stdout").read_text())["url"]) as client:
        video_id = client.add_video(video_file)
        expected_body = client.ask_question(video_id)
        for path in (tmp_path / "model").rglob("*.safetensors"):
            os.truncate(path, 0)
        assert client.ask_question(video_id) == expected_body
        [generator_process] = find_processes(":Generator", server_process)
        generator_process.kill()
        assert client.ask_question(video_id) == expected_body
        assert "truncated" in wait_until(lambda: client.describe_service()["rollout_problem"])

    def signal_process_group():
        # The `timeout` command signals both the process and its group.
        server_process.terminate()
        os.killpg(server_process.pid, signal.SIGTERM)

    assert_clean_exit(server_process, tmp_path / "stderr", signal_process_group)


def test_service_stops_on_sigterm_during_startup(server_process, tmp_path):
    wait_for_server(
        server_process,
        lambda: find_processes("ServeController", server_process),
        tmp_path / "stderr",
        400,
    )
    assert_clean_exit(server_process, tmp_path / "stderr", server_process.terminate)
