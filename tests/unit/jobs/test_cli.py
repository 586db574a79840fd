import logging
import re

import pytest

from support.command import run_command
from vidray import __version__
from vidray.runtime.logs import VERBOSE_VARIABLE
from vidray.schema import FrameSettings
from vidray_jobs.cli import build_command


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    monkeypatch.setenv(VERBOSE_VARIABLE, "0")


def test_version_prints_package_version():
    assert run_command("--version") == (0, f"vidray {__version__}\n")


@pytest.mark.parametrize("command", ["", *build_command().commands])
def test_help_lists_verbose_and_no_flag_type(command):
    exit_code, output = run_command(*command.split(), "--help")
    assert exit_code == 0
    assert "--verbose" in output
    assert "bool" not in output


def test_help_shows_default_frame_settings():
    _, output = run_command("ingest", "--help")
    for name, default in vars(FrameSettings()).items():
        assert re.search(rf"--{name.replace('_', '-')} .*\[default: \({default}\)\]", output)


@pytest.mark.parametrize(
    ("arguments", "is_verbose"),
    [(["datasets"], False), (["--verbose", "datasets"], True), (["datasets", "--verbose"], True)],
)
def test_verbose_adds_debug_records_to_warnings(monkeypatch, capsys, arguments, is_verbose):
    def log_records():
        logging.getLogger("vidray.datasets").debug("debug record")
        logging.getLogger("vidray_pipelines.ingest").warning("warning record")
        return []

    monkeypatch.setattr("vidray_jobs.commands.datasets.list_datasets", log_records)
    assert run_command(*arguments)[0] == 0
    error_output = capsys.readouterr().err
    assert error_output.count("warning record") == 1
    assert ("DEBUG vidray.datasets: debug record" in error_output) == is_verbose


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_cli_prints_traceback_only_when_verbose(tmp_path, capsys, flags):
    message, _ = run_command("inspect", tmp_path / "absent", *flags)
    assert message.startswith("error: ")
    assert ("in run_inspect" in capsys.readouterr().err) == bool(flags)
