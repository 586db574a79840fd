"""The check that fails `make test` if a collected test was not run.

As a pytest plugin, this module writes what one session collected and ran to `--execution-report`.
As a script, it compares the reports of sessions that together must run every test.
"""

import argparse
import json
import re
import sys
from pathlib import Path


class ExecutionRecorder:
    def __init__(self, report_path):
        self.report_path = report_path
        self.collected_ids, self.executed_ids, self.skip_reasons = [], [], {}

    def pytest_itemcollected(self, item):
        self.collected_ids.append(item.nodeid)

    def pytest_collectreport(self, report):
        if report.skipped:
            self.collected_ids.append(report.nodeid)
            self.record_skip(report)

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            self.record_skip(report)
        elif report.when == "call":
            self.executed_ids.append(report.nodeid)

    def record_skip(self, report):
        _, _, self.skip_reasons[report.nodeid] = report.longrepr

    def pytest_sessionfinish(self):
        report = {
            "collected_ids": self.collected_ids,
            "executed_ids": self.executed_ids,
            "skip_reasons": self.skip_reasons,
        }
        self.report_path.parent.mkdir(parents=True, exist_ok=True)
        self.report_path.write_text(json.dumps(report))


def pytest_addoption(parser):
    parser.addoption("--execution-report", type=Path, required=True)


def pytest_configure(config):
    config.pluginmanager.register(ExecutionRecorder(config.getoption("--execution-report")))


def find_unexecuted_tests(reports, allowed_skip_pattern):
    """Return the reason by unexecuted test id, omitting skips matching `allowed_skip_pattern`."""
    collected_ids = {test_id for report in reports for test_id in report["collected_ids"]}
    executed_ids = {test_id for report in reports for test_id in report["executed_ids"]}
    skip_reasons = dict(item for report in reports for item in report["skip_reasons"].items())
    return {
        test_id: skip_reasons.get(test_id, "Selected by no session")
        for test_id in sorted(collected_ids - executed_ids)
        if test_id not in skip_reasons or not re.search(allowed_skip_pattern, skip_reasons[test_id])
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report_paths", nargs="+", type=Path)
    parser.add_argument("--allowed-skips", required=True, help="a pattern for skip reasons")
    arguments = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in arguments.report_paths]
    if unexecuted_tests := find_unexecuted_tests(reports, arguments.allowed_skips):
        lines = (f"  {test_id}: {reason}" for test_id, reason in unexecuted_tests.items())
        sys.exit("\n".join([f"{len(unexecuted_tests)} collected tests were not run:", *lines]))


if __name__ == "__main__":
    main()
