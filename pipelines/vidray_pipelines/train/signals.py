"""Saving a checkpoint at the current step on SIGINT or SIGTERM."""

import signal
import threading
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from vidray.runtime.progress import console
from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignals(AbstractContextManager["StopSignals"]):
    """In the `with` block, the first of `STOP_SIGNALS` makes the workers checkpoint and exit.

    A later SIGINT, or a signal before `has_started` is set, is passed to the replaced handler.
    The block then raises `KeyboardInterrupt` for SIGINT, or `SystemExit` for SIGTERM.
    """

    def __init__(self, directory: CheckpointDirectory, has_started: threading.Event) -> None:
        self._directory = directory
        self._has_started = has_started
        self._original_handlers = {signum: signal.getsignal(signum) for signum in STOP_SIGNALS}
        self._replaced_handlers: dict[int, Any] = {}
        self._received_signal: int | None = None

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        for signum, handler in self._original_handlers.items():
            if signal.getsignal(signum) is not handler:
                signal.signal(signum, handler)
        # Ray Train's handler holds a reference that keeps its controller's process alive.
        self._replaced_handlers.clear()
        if self._received_signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM) from None
        # Ray Train's SIGINT handler calls `sys.exit`.
        if self._received_signal or isinstance(error, SystemExit):
            raise KeyboardInterrupt from None

    def install_handlers(self) -> None:
        """Install the `STOP_SIGNALS` handlers. Call in the main thread, in the `with` block."""
        for signum in STOP_SIGNALS:
            self._replaced_handlers[signum] = signal.signal(signum, self._handle_signal)

    def _handle_signal(self, signum: int, frame: FrameType | None) -> None:
        is_first_signal = self._received_signal is None
        if not is_first_signal and signum == signal.SIGTERM:
            # timeout(1) sends SIGTERM both to the process and to its process group.
            return
        self._received_signal = signum
        if is_first_signal:
            self._directory.request_stop()
            if self._has_started.is_set():
                console.print("Saving a checkpoint after this step. Repeat Ctrl-C to exit now.")
                return
        if callable(handler := self._replaced_handlers[signum]):
            handler(signum, frame)
        raise KeyboardInterrupt
