"""The first signal waits for a checkpoint, and a repeated SIGINT interrupts immediately."""

import signal
import threading
from signal import SIGINT, SIGTERM

import pytest

from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory
from vidray_pipelines.train.signals import StopSignals


@pytest.mark.parametrize(
    ("has_started", "signums", "deferred_count", "error_type"),
    [
        (True, [SIGINT], 1, KeyboardInterrupt),
        (True, [SIGINT, SIGINT], 1, KeyboardInterrupt),
        (True, [SIGTERM, SIGTERM], 2, SystemExit),
        (False, [SIGTERM], 0, SystemExit),
    ],
)
def test_stop_signals_defer_error_until_block_exits(
    tmp_path, has_started, signums, deferred_count, error_type
):
    directory, start_event, deferred_signums = (
        CheckpointDirectory.from_location(str(tmp_path)),
        threading.Event(),
        [],
    )
    if has_started:
        start_event.set()
    original_handlers = list(map(signal.getsignal, (SIGINT, SIGTERM)))
    signals = StopSignals(directory, start_event)
    with pytest.raises(error_type), signals:
        signals.install_handlers()
        for signum in signums:
            signal.raise_signal(signum)
            deferred_signums.append(signum)
    assert (len(deferred_signums), directory.is_stop_requested()) == (deferred_count, True)
    assert list(map(signal.getsignal, (SIGINT, SIGTERM))) == original_handlers
