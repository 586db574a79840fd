"""A progress bar on standard error, or periodic log lines if it is not a terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from vidray.runtime.terminal import EscapingConsole, escape_control_characters

LOG_INTERVAL_SECONDS = 30

console = EscapingConsole(stderr=True)


class ProgressCallback(Protocol):
    def __call__(self, amount: int = 1, note: str = "", total: int | None = None) -> None:
        """Add `amount` completed units, show `note`, and replace the total if `total` is set."""


@contextmanager
def show_progress(title: str, total: int | None) -> Iterator[ProgressCallback]:
    """Show a progress bar with `title` and `total` in the block; yield its update callback."""
    title = escape_control_characters(title)
    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task_id = progress_bar.add_task(title, total=total, note="")
    last_log_time = time.monotonic()

    def update_progress(amount: int = 1, note: str = "", total: int | None = None) -> None:
        nonlocal last_log_time
        note = escape_control_characters(note)
        progress_bar.update(task_id, advance=amount, note=note, total=total)
        if progress_bar.disable and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            task = progress_bar.tasks[0]
            console.print(f"{title}: {task.completed:.0f}/{task.total or '?'} {note}".rstrip())

    if progress_bar.disable:
        yield update_progress
        return
    with progress_bar:
        yield update_progress
