import json
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


def test_gpu_benchmark_compares_equal_work_and_counts_flops(monkeypatch, capsys):
    options = "--tiny --json --repeats 1 --calls 1 --peak-tflops 1"
    monkeypatch.setattr(sys, "argv", ["gpu.py", *options.split()])
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(BENCHMARK_DIRECTORY / "gpu.py"), run_name="__main__")

    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(row["work"], row["contender"]) for row in rows] == [
        (workload, implementation)
        for workload in ("violet", "sevit", "embedding", "generation")
        for implementation in ("literal", "vidray")
    ]
    assert [row["check"] for row in rows if not row["is_equivalent"]] == []
    assert all(row["utilisation"] > 0 for row in rows)
    assert exit_info.value.code == 0
