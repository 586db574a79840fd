"""Finding, and waiting for, the processes that tests start."""

import os
import random
import socket
import time
from contextlib import suppress

import psutil

# `_CANDIDATE_PORTS` are above Ray's worker ports and below the ephemeral range, where the kernel
# could assign a port to another socket before the server binds it. Each process shuffles them.
_CANDIDATE_PORTS = iter(random.Random(os.getpid()).sample(range(20_000, 32_000), 12_000))


def allocate_port():
    """Return an unused loopback port for a server that cannot be given an open socket."""
    for port in _CANDIDATE_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("No port from 20000 to 31999 is free.")


def wait_until(
    condition,
    timeout_seconds=60,
    *,
    describe_failure=lambda: "The condition was not met before the timeout.",
):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, describe_failure()
        time.sleep(0.05)
    return result


def wait_for_server(process, is_ready, log_path, timeout_seconds):
    """Wait until `is_ready()` is true.

    Fail with the content of `log_path` if `process` exits or `timeout_seconds` elapse.
    """
    wait_until(
        lambda: process.poll() is not None or is_ready(),
        timeout_seconds,
        describe_failure=log_path.read_text,
    )
    assert process.poll() is None, log_path.read_text()


def find_processes(title, root=None):
    """Return the descendants of `root` whose command line contains `title`, oldest first."""
    matching_processes = []
    for process in (root or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                matching_processes.append(process)
    return sorted(matching_processes, key=psutil.Process.create_time)
