"""The check at the end of `make test`, on real pytest sessions over a small suite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import execution_report

SUITE_SOURCE = """
import pytest

def test_first(): pass
def test_second(): pass
def test_skipped(): pytest.skip("the tool is missing")
"""


def run_python_subprocess(directory, *arguments):
    environment = os.environ | {
        "PYTHONPATH": str(Path(execution_report.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    (directory / "test_suite.py").write_text(SUITE_SOURCE)
    (directory / "test_module.py").write_text("import pytest; pytest.importorskip('no_library')")
    for report_name, keyword_expression in {"first": "first", "others": "not first"}.items():
        options = ["-p", execution_report.__name__, f"--execution-report={report_name}.json"]
        process = run_python_subprocess(
            directory, "-m", "pytest", *options, "-k", keyword_expression
        )
        assert process.returncode == 0, process.stdout + process.stderr
    return directory


@pytest.mark.parametrize(
    ("report_files", "allowed_skips", "expected_ids"),
    [
        (["first.json", "others.json"], ".", []),
        (["others.json"], ".", ["test_suite.py::test_first"]),
        (["first.json", "others.json"], "no_library", ["test_suite.py::test_skipped"]),
        (["first.json", "others.json"], "tool is missing", ["test_module.py"]),
    ],
)
def test_check_fails_with_ids_of_unexecuted_tests(
    report_directory, report_files, allowed_skips, expected_ids
):
    process = run_python_subprocess(
        report_directory,
        execution_report.__file__,
        *report_files,
        f"--allowed-skips={allowed_skips}",
    )
    reported_ids = [line.strip().partition(": ")[0] for line in process.stderr.splitlines()[1:]]
    assert (process.returncode, reported_ids) == (int(bool(expected_ids)), expected_ids)
