"""Running `vidray` in this process."""

import io
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from vidray_jobs.cli import main


def run_command(*arguments):
    """Run `vidray` with `arguments`; return its exit status or error message, and its stdout."""
    with (
        patch.object(sys, "argv", ["vidray", *map(str, arguments)]),
        patch("signal.signal"),
        redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return exit_info.value.code, output.getvalue()
