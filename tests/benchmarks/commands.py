"""Subprocess runners for `vidray` commands and the baseline scripts in `stock/`."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

BENCHMARK_DIRECTORY = Path(__file__).parent
MEMORY_SAMPLING_INTERVAL_SECONDS = 0.25


def run_vidray(*arguments, home, measure_memory=False):
    """Run a `vidray` command in a subprocess, and return its parsed JSON output.

    `measure_memory` adds `peak_bytes`, and slows the command slightly.
    """
    return _run_module(
        ["vidray_jobs", *arguments, "--json"], {"VIDRAY_HOME": str(home)}, measure_memory
    )


def run_stock_script(script_name, *arguments):
    """Run the script `script_name` in `stock/` with `arguments`, and return its JSON output."""
    return _run_module(
        [f"stock.{script_name}", *arguments],
        {"PYTHONPATH": f"{BENCHMARK_DIRECTORY}{os.pathsep}{BENCHMARK_DIRECTORY.parent}"},
    )


def _run_module(arguments, environment, measure_memory=False):
    command, peak_bytes = [sys.executable, "-m", *map(str, arguments)], 0
    with tempfile.TemporaryFile("w+") as output_file, tempfile.TemporaryFile("w+") as error_file:
        process = psutil.Popen(
            command, stdout=output_file, stderr=error_file, env=os.environ | environment
        )
        while measure_memory and process.poll() is None:
            peak_bytes = max(peak_bytes, _measure_memory_bytes(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(MEMORY_SAMPLING_INTERVAL_SECONDS)
        exit_code = process.wait()
        output_file.seek(0)
        error_file.seek(0)
        if exit_code:
            print(error_file.read()[-4000:], file=sys.stderr)
            raise subprocess.CalledProcessError(exit_code, command)
        # Some libraries log to standard output before a stock script prints.
        output_text = output_file.read()
        return json.loads(output_text[output_text.index("{") :]) | (
            {"peak_bytes": peak_bytes} if measure_memory else {}
        )


def _measure_memory_bytes(process):
    """Return the memory of `process` and its descendants, as PSS where available, else RSS."""
    total_bytes = 0
    with suppress(psutil.Error):
        for member_process in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory_info = member_process.memory_full_info()
                total_bytes += getattr(memory_info, "pss", memory_info.rss)
    return total_bytes
