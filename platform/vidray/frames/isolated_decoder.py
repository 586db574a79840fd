"""Decodes in a subprocess, so that a crash or a hang fails only the file that caused it."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from vidray.errors import DecodeError, VidrayError
from vidray.frames import decoder_process
from vidray.frames.limits import DECODE_TIMEOUT_SECONDS
from vidray.schema import FrameSettings

if TYPE_CHECKING:
    from vidray.frames.decode import DecodedClip

logger = logging.getLogger(__name__)

# A request's `deadline_seconds` is
# `timeout_seconds` * (`_DEADLINE_TIMEOUT_COUNT` + file size / `_BYTES_PER_TIMEOUT`).
_DEADLINE_TIMEOUT_COUNT = 10
_BYTES_PER_TIMEOUT = 5 * 2**20
_POLL_INTERVAL_SECONDS = 0.5


class _ProcessCrashError(Exception):
    """The subprocess exited during a request."""


def _read_clip(path: str, settings: FrameSettings, **read_options: Any) -> "DecodedClip":
    # `read_jpegs` is imported here so that only the subprocess loads FFmpeg at startup.
    from vidray.frames.decode import read_jpegs

    return read_jpegs(path, settings, **read_options)


class IsolatedDecoder:
    """Runs `read_clip` in a reused subprocess. Another thread may set `cancel_event` to abort."""

    def __init__(self, read_clip: Callable[..., "DecodedClip"] = _read_clip) -> None:
        self._read_clip = read_clip
        self.cancel_event = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def decode_clip(
        self,
        path: str,
        settings: FrameSettings,
        timeout_seconds: float = DECODE_TIMEOUT_SECONDS,
        on_progress: Callable[[int, int], None] | None = None,
        **read_options: Any,
    ) -> "DecodedClip":
        """Return the result of `read_jpegs`, with `jpegs` as an Arrow binary array.

        Raise `DecodeError` if the subprocess neither reads nor decodes for `timeout_seconds`.
        `on_progress` is called for the first frame, the last frame and periodically in between.
        """
        timeout_count = _DEADLINE_TIMEOUT_COUNT + Path(path).stat().st_size / _BYTES_PER_TIMEOUT
        deadline_seconds = timeout_seconds * timeout_count
        request = self._read_clip, path, settings, read_options, deadline_seconds
        try:
            return self._send_request(request, timeout_seconds, deadline_seconds, on_progress)
        except _ProcessCrashError as error:
            # The cause may be an earlier file or low memory, so retry once in a new process.
            logger.info("The decoder process crashed on %s (%s); retrying once", path, error)
        try:
            return self._send_request(request, timeout_seconds, deadline_seconds, on_progress)
        except _ProcessCrashError as error:
            raise DecodeError(f"decoder crashed: {error}") from None

    def close(self) -> None:
        """Kill the subprocess. The next request starts a new one."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log_file.close()
            self._process = None

    def _start_process(self) -> "subprocess.Popen[bytes]":
        self._connection, child_pipe = Pipe()
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        with child_pipe:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", decoder_process.__name__, str(child_pipe.fileno())],
                pass_fds=[child_pipe.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log_file,
                stderr=self._log_file,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            )

    def _send_request(
        self,
        request: tuple[object, ...],
        timeout_seconds: float,
        deadline_seconds: float,
        on_progress: Callable[[int, int], None] | None,
    ) -> "DecodedClip":
        is_new_process, message_type = self._process is None, None
        process = self._process = self._process or self._start_process()
        try:
            self._connection.send(request)
            while message_type in (None, decoder_process.READY, decoder_process.PROGRESS):
                startup_seconds = 60 if message_type is None else 0
                time_limits = timeout_seconds + startup_seconds, deadline_seconds + startup_seconds
                message_type, payload = self._receive_message(process.pid, *time_limits)
                if message_type == decoder_process.PROGRESS and on_progress:
                    on_progress(*payload)
            if message_type == decoder_process.RESULT:
                clip, jpeg_sizes = payload
                return replace(clip, jpegs=self._receive_jpegs(jpeg_sizes))
        except (EOFError, ConnectionError):
            exit_code = process.wait()
            log_text = os.pread(self._log_file.fileno(), 4096, 0).decode(errors="replace")
            self.close()
            if exit_code == -signal.SIGALRM:
                raise _create_deadline_error(deadline_seconds) from None
            if is_new_process and message_type is None and exit_code > 0:
                raise VidrayError(f"The decoder process failed to start: {log_text}") from None
            exit_reason = (
                signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
            )
            raise _ProcessCrashError(exit_reason) from None
        except BaseException:
            self.close()
            raise
        raise DecodeError(payload.encode(errors="replace").decode())

    def _receive_message(self, pid: int, timeout_seconds: float, deadline_seconds: float) -> Any:
        start_time = last_progress_time = time.monotonic()
        bytes_read = None
        while not self.cancel_event.is_set():
            if self._connection.poll(_POLL_INTERVAL_SECONDS):
                return self._connection.recv()
            current_time = time.monotonic()
            previous_bytes_read, bytes_read = bytes_read, _get_bytes_read(pid)
            if bytes_read is None or bytes_read != previous_bytes_read:
                last_progress_time = current_time
            if current_time - last_progress_time > timeout_seconds:
                raise DecodeError(f"decoder hung: no progress for {timeout_seconds:g} s")
            if current_time - start_time > deadline_seconds:
                raise _create_deadline_error(deadline_seconds)
        raise InterruptedError

    def _receive_jpegs(self, jpeg_sizes: list[int]) -> pa.Array:
        """Read JPEGs of `jpeg_sizes` bytes directly into an Arrow buffer, avoiding a copy."""
        offsets = np.cumsum([0, *jpeg_sizes], dtype=np.int64)
        jpeg_buffer = np.empty(offsets[-1], np.uint8)
        unfilled_view = jpeg_buffer.data
        while unfilled_view:
            if not (byte_count := os.readv(self._connection.fileno(), [unfilled_view])):
                raise EOFError
            unfilled_view = unfilled_view[byte_count:]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(jpeg_buffer)]
        return pa.Array.from_buffers(pa.large_binary(), len(jpeg_sizes), buffers)


def _create_deadline_error(deadline_seconds: float) -> DecodeError:
    return DecodeError(f"decoder hung: not finished after {deadline_seconds:.0f} s")


def _get_bytes_read(pid: int) -> int | None:
    """Return the bytes read by `pid`, or None if unknown; then only `deadline_seconds` applies."""
    try:
        return int(Path(f"/proc/{pid}/io").read_text().split()[1])
    except (OSError, IndexError):
        return None
