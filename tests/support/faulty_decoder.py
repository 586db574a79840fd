"""A `read_jpegs` wrapper that injects the fault named by the file's stem."""

import ctypes
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from vidray.frames.decode import read_jpegs


def read_clip_with_fault(path, settings, **read_options):
    path = Path(path)
    if path.stem == "segfault":
        ctypes.string_at(0)
    elif path.stem == "exit":
        os._exit(3)
    elif path.stem == "raise":
        raise MemoryError("out of memory")
    elif path.stem == "hang":
        time.sleep(600)
    elif path.stem == "loop":
        while True:
            path.read_bytes()
    elif path.stem == "slow":
        for _ in range(20):
            path.read_bytes()
            time.sleep(0.1)
    elif path.stem == "progress":
        for decoded_count in range(20):
            read_options["on_progress"](decoded_count, 20)
            time.sleep(0.1)
    elif path.stem == "huge":
        return replace(read_jpegs(path, settings), jpegs=[b"x" * size for size in [50_000] * 4000])
    elif path.stem == "once" and not path.with_suffix(".seen").exists():
        path.with_suffix(".seen").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return read_jpegs(path, settings, **read_options)
