"""The sockets, files and processes of `vidray train` on an embedded Ray cluster."""

import ipaddress
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

# Every Python process of the run imports this audit hook, which logs each contacted host and
# blocks non-loopback hosts.
SOCKET_AUDIT_SCRIPT = """
import os, sys

def audit_socket_event(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo" and arguments[0]:
        host = arguments[0]
    else:
        return
    with open(os.environ["SOCKET_AUDIT_LOG"], "a") as log_file:
        print(host, file=log_file)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"the test blocks {host}")

sys.addaudithook(audit_socket_event)
"""


@dataclass
class InterruptedRun:
    socket_addresses: set
    contacted_hosts: set
    processes: set
    exit_code: int
    output: str
    home_directory: Path


@pytest.fixture(scope="module")
def interrupted_run(solid_color_store, blip_directory, clip_directory, tmp_path_factory):
    """A training run on two workers that received SIGINT after it logged a step."""
    directory = tmp_path_factory.mktemp("embedded")
    home_directory, output_path = directory / "home", directory / "output"
    audit_log_path = directory / "hosts"
    (directory / "sitecustomize.py").write_text(SOCKET_AUDIT_SCRIPT)
    home_directory.mkdir()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "GLOO_", "NCCL_", "MLFLOW_"))
    } | {
        "HOME": str(home_directory),
        "PYTHONPATH": str(directory),
        "SOCKET_AUDIT_LOG": str(audit_log_path),
        "TTY_COMPATIBLE": "1",
        "RAY_worker_niceness": "0",
    }
    overrides = [
        f"store={solid_color_store.location}",
        "name=interrupted",
        "workers=2",
        "epochs=10000",
    ]
    overrides += [f"model.generator={blip_directory}", f"model.retriever={clip_directory}"]
    with output_path.open("w") as output_file:
        driver_process = psutil.Popen(
            [sys.executable, "-m", "vidray_jobs", "train", "sevit-mar", *overrides],
            env=environment,
            stdout=output_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A shell sets SIGINT to SIG_IGN if it runs the tests in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    processes, socket_addresses, deadline = {driver_process}, set(), time.monotonic() + 600
    try:
        output = ""
        while "loss " not in output:
            time.sleep(1)
            output = output_path.read_text()
            assert driver_process.poll() is None and time.monotonic() < deadline, output
            processes.update(driver_process.children(recursive=True))
            for process in processes:
                socket_addresses.update(list_socket_addresses(process))
        os.killpg(driver_process.pid, signal.SIGINT)
        exit_code = driver_process.wait(60)
        psutil.wait_procs(processes, timeout=20)
        yield InterruptedRun(
            socket_addresses,
            set(audit_log_path.read_text().split()),
            processes,
            exit_code,
            output_path.read_text(),
            home_directory,
        )
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def list_socket_addresses(process):
    with suppress(psutil.Error):
        return [
            address.ip
            for connection in process.net_connections()
            for address in (connection.laddr, connection.raddr)
            if address
        ]
    return []


def is_running(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_embedded_ray_binds_only_loopback(interrupted_run):
    assert interrupted_run.socket_addresses
    for address in map(ipaddress.ip_address, interrupted_run.socket_addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, address


def test_embedded_ray_contacts_no_external_host(interrupted_run):
    assert interrupted_run.contacted_hosts <= {"127.0.0.1", "::1", "localhost"}


def test_embedded_ray_writes_nothing_to_home_directory(interrupted_run):
    assert list(interrupted_run.home_directory.rglob("*")) == []


def test_embedded_ray_hides_worker_output_by_default(interrupted_run):
    assert "pid=" not in interrupted_run.output


def test_sigint_stops_every_process_without_traceback(interrupted_run):
    assert interrupted_run.exit_code == 130
    assert list(filter(is_running, interrupted_run.processes)) == []
    assert "Traceback" not in interrupted_run.output


def test_sigint_saves_checkpoint(interrupted_run):
    [step] = re.findall(r"The same command resumes after step (\d+)", interrupted_run.output)
    assert int(step) >= 1
