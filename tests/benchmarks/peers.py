"""Times vidray against peer libraries, on the same inputs with interleaved runs.

    python tests/benchmarks/peers.py VIDEOS WORK [--only ROW ...] [--repeats N] [--size FACTOR]

VIDEOS is the directory that the tests take as VIDRAY_TEST_DATA. These parts of it are read:
msrvtt/ (videos/, questions.csv and captions.csv), msvd/videos/ and unshrunk/. WORK keeps the
videos and stores generated from them. Each result is appended to its results.jsonl.
It needs ffmpeg, decord and torchcodec. Every implementation may use all available cores.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from inputs import BenchmarkInputs
from timing import format_table_header

ROW_NAMES = ("decode", "ingest", "index", "ask", "step", "evaluate", "feeding", "scaling")
COLUMN_TITLES = ("Work", "vidray", "Against", "Ratio", "Target", "Verdict", "Checks and notes")


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("videos", type=Path)
    add_argument("work", type=Path)
    add_argument(
        "--only",
        nargs="+",
        choices=ROW_NAMES,
        default=ROW_NAMES,
        metavar="ROW",
        help=", ".join(ROW_NAMES),
    )
    add_argument("--repeats", type=int, help="by default 1 for slow work, and 2 or 3 for the rest")
    add_argument(
        "--size", type=float, default=1, help="multiplies every row's clips, seconds or questions"
    )
    add_argument(
        "--tiny", action="store_true", help="tiny random models, to try the benchmark itself"
    )
    add_argument(
        "--sources", nargs="+", type=Path, help="decode: these videos or directories instead"
    )
    add_argument("--threads", type=int, default=1, help="decode: for every reader")
    add_argument("--cpu-time", action="store_true", help="decode: steadier on a busy machine")
    add_argument(
        "--recall", type=int, metavar="CLIPS", help="index: also compare R@1 on so many clips"
    )
    add_argument(
        "--step-recipe", default="sevit-laptop", help="step: it selects the trainable weights"
    )
    add_argument(
        "--fed-recipe", nargs="+", default=["violet-tiny"], help="feeding: with any overrides"
    )
    options = parser.parse_args()
    if not (options.videos / "msrvtt" / "questions.csv").is_file():
        parser.error(f"{options.videos} has no msrvtt/questions.csv")
    return options


def run_row(row_name, options):
    inputs, all_equivalent = BenchmarkInputs(options), True
    os.environ["VIDRAY_HOME"] = str(inputs.create_temporary_directory())
    for result in import_module(f"rows.{row_name}").measure_row(inputs):
        print(result, flush=True)
        with (options.work / "results.jsonl").open("a") as file:
            print(json.dumps({"row": row_name, "size": options.size, **asdict(result)}), file=file)
        all_equivalent &= result.is_equivalent
    sys.exit(not all_equivalent)


def main():
    options = parse_options()
    options.work.mkdir(parents=True, exist_ok=True)
    (options.work / "results.jsonl").write_text("")
    for variable_name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
        os.environ.pop(variable_name, None)
    print(format_table_header(*COLUMN_TITLES), flush=True)
    seconds_by_row, failed_rows = {}, []
    for row_name in options.only:
        start_time = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=options.work.resolve()) as options.scratch:
            # One process per row releases its models' memory and isolates its failure.
            process = multiprocessing.get_context("spawn").Process(
                target=run_row, args=(row_name, options)
            )
            process.start()
            process.join()
        seconds_by_row[row_name] = time.perf_counter() - start_time
        failed_rows += [row_name] if process.exitcode else []
    duration_texts = [f"{row_name} {seconds:.0f} s" for row_name, seconds in seconds_by_row.items()]
    print(f"\nTook {', '.join(duration_texts)}.")
    if failed_rows:
        sys.exit(
            f"These rows failed, or their outputs were not equivalent: {', '.join(failed_rows)}."
        )


if __name__ == "__main__":
    main()
