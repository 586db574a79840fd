"""Command output, as text or as one JSON document."""

import dataclasses
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import typer

from vidray.runtime.terminal import EscapingConsole

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

stdout = EscapingConsole()


def print_result(result: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    """Print `result`, made of dataclasses, dicts and lists, as JSON or by calling `print_text`."""
    if as_json:
        print(json.dumps(result, default=dataclasses.asdict, allow_nan=False))
    else:
        print_text(result)


def redirect_stdout_to_stderr() -> AbstractContextManager[object]:
    """Redirect `sys.stdout`, where Ray reports a worker failure, to keep `--json` output valid."""
    return redirect_stdout(sys.stderr)


def print_metrics(metrics: dict[str, float]) -> None:
    """Print one aligned line per entry of `metrics`, rounded to two decimal places."""
    name_width = max(map(len, metrics), default=0)
    for name, value in metrics.items():
        stdout.print(f"{name:<{name_width}}  {round(value, 2):g}")
