"""Times the `ingest` command against Ray Data with decord."""

import json
import math
import shutil
from dataclasses import asdict

import pyarrow.compute as pc
import pyarrow.dataset
from commands import run_stock_script, run_vidray
from timing import build_speedup_result, get_run_times, time_interleaved

from vidray import Store
from vidray.schema import FrameSettings

TARGET_SPEEDUP = 2


def count_stored_frames(directory):
    clip_table = Store.open(directory).clips()
    # Deduplicated clips have the same shard offset, and are counted once.
    distinct_offsets = clip_table.group_by(["shard", "batch", "offset"]).aggregate([])
    return len(distinct_offsets), sum(
        pc.sum(clip_table[f"{view}_frames"]).as_py() for view in ("count", "fps")
    )


def count_parquet_frames(directory):
    table = pyarrow.dataset.dataset(directory).to_table(["count", "fps"])
    return len(table), sum(pc.sum(pc.list_value_length(view)).as_py() for view in table.columns)


def measure_and_delete_output(output):
    """Return the clip count, frame count and megabytes of `output`, and delete its directory."""
    directory, count_frames = output
    counts = (
        *count_frames(directory),
        sum(path.stat().st_size for path in directory.rglob("*")) / 1e6,
    )
    shutil.rmtree(directory)
    return counts


def measure_row(inputs):
    clip_count = inputs.scale_input_size(1000)
    yield compare_ingest(inputs, inputs.ensure_clip_directory(clip_count), clip_count, "at 3 fps")
    yield compare_ingest(
        inputs,
        inputs.ensure_clip_directory(clip_count, full_rate=True),
        clip_count,
        "of 360p at 30 fps",
    )


def compare_ingest(inputs, source_directory, clip_count, clip_description):
    def run_vidray_ingest():
        run_vidray(
            "ingest",
            source_directory,
            store_directory := inputs.create_temporary_directory() / "store",
            home=inputs.create_temporary_directory(),
        )
        return store_directory, count_stored_frames

    def run_stock_ingest():
        run_stock_script(
            "ingest",
            source_directory,
            directory := inputs.create_temporary_directory(),
            json.dumps(asdict(FrameSettings())),
        )
        return directory, count_parquet_frames

    timings = time_interleaved(
        {"vidray": run_vidray_ingest, "peer": run_stock_ingest},
        inputs.get_repeat_count(1),
        measure_and_delete_output,
    )
    clip_counts, frame_counts, sizes_mb = zip(
        *(timing.first_output for timing in timings.values()), strict=True
    )
    return build_speedup_result(
        f"ingest, {clip_count:,} clips {clip_description}, whole command",
        timings["vidray"].median_seconds,
        "Ray Data with decord",
        timings["peer"].median_seconds,
        TARGET_SPEEDUP,
        is_equivalent=clip_counts == (clip_count, clip_count)
        and math.isclose(*frame_counts, rel_tol=0.01),
        note="{:,} and {:,} clips; {:,} and {:,} frames; {:.0f} and {:.0f} MB".format(
            *clip_counts, *frame_counts, *sizes_mb
        ),
        runs=get_run_times(timings),
    )
