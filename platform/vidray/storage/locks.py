"""Exclusive file locks, which the kernel releases when their process exits."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def acquire_file_lock(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Lock `path` for the block, and yield whether it was acquired (always, if `blocking`).

    The file is created if it is missing; its parent directory is not.
    """
    with path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            is_acquired = True
        except BlockingIOError:
            is_acquired = False
        yield is_acquired
