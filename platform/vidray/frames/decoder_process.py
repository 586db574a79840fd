"""The subprocess of `IsolatedDecoder`, which handles decode requests sequentially."""

import ctypes
import resource
import signal
import socket
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection

from vidray.errors import VidrayError

# Message types. Every message to the parent process is a (message type, payload) tuple.
READY, PROGRESS, RESULT, ERROR = "ready", "progress", "result", "error"
_PROGRESS_INTERVAL_SECONDS = 0.1
_HEAP_TRIM_BYTES = 32 * 2**20


def _handle_request(connection: Connection) -> None:
    read_clip, path, settings, read_options, deadline_seconds = connection.recv()
    connection.send((READY, None))
    last_report_time = time.monotonic()

    def report_progress(decoded_count: int, total_count: int) -> None:
        # A small file is decoded from memory, so the process's I/O counter shows no progress.
        nonlocal last_report_time
        is_report_due = time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS
        if is_report_due or decoded_count in (1, total_count):
            connection.send((PROGRESS, (decoded_count, total_count)))
            last_report_time = time.monotonic()

    # SIGALRM terminates this process after `deadline_seconds`, even if its parent has exited.
    signal.setitimer(signal.ITIMER_REAL, deadline_seconds)
    try:
        clip = read_clip(path, settings, on_progress=report_progress, **read_options)
    except VidrayError as error:
        connection.send((ERROR, str(error)))
    except Exception as error:
        connection.send((ERROR, f"decoder failed: {type(error).__name__}: {error}"))
    else:
        connection.send((RESULT, (replace(clip, jpegs=[]), [len(jpeg) for jpeg in clip.jpegs])))
        _send_jpegs(clip.jpegs, connection)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _send_jpegs(jpegs: list[bytes], connection: Connection) -> None:
    """Send and free each of `jpegs`, so that both processes together hold only one copy."""
    jpegs.reverse()
    freed_bytes = 0
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as stream:
        while jpegs:
            freed_bytes += len(jpegs[-1])
            stream.sendall(jpegs.pop())
            if freed_bytes > _HEAP_TRIM_BYTES and sys.platform == "linux":
                # glibc returns small freed blocks to the system only on `malloc_trim`.
                ctypes.CDLL(None).malloc_trim(0)
                freed_bytes = 0


def main() -> None:
    """Handle requests from the file descriptor `sys.argv[1]` until it is closed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # The parent process handles SIGINT. Exiting here would be reported as a decoder crash.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    try:
        while True:
            _handle_request(connection)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
