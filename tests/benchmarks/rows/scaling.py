"""Measures each command's time and peak memory on inputs `SCALE_FACTOR` times as large.

The scaled inputs are clips, seconds and questions. The models are tiny, since real models have a
constant cost per frame and their weights would dominate the memory. Start-up is included, so a time
ratio well below `SCALE_FACTOR` means that start-up dominates.
"""

import math
from functools import partial

from commands import run_vidray
from inputs import ensure_vectors
from timing import Result, format_duration, get_run_times, time_interleaved

SCALE_FACTOR = 10
MAX_TIME_RATIO = 11
MAX_MEMORY_RATIO = 1.25
QUESTIONS_PER_CLIP = 20
"""The minimum number of questions per clip in the MSRVTT subset."""


def compare_input_sizes(workload_name, base_size, run_command, get_completed_count, repeat_count):
    """Time `run_command` on `base_size` and on `SCALE_FACTOR * base_size`."""
    input_sizes = base_size, SCALE_FACTOR * base_size
    timings = time_interleaved(
        {input_size: partial(run_command, input_size) for input_size in input_sizes}, repeat_count
    )
    small_timing, large_timing = timings.values()
    small_peak_bytes, large_peak_bytes = (
        max(output["peak_bytes"] for output in timing.outputs)
        for timing in (small_timing, large_timing)
    )
    time_ratio = large_timing.median_seconds / small_timing.median_seconds
    marginal_seconds = (large_timing.median_seconds - small_timing.median_seconds) / (
        input_sizes[1] - base_size
    )
    return Result(
        f"{workload_name}: {input_sizes[1]:,} against {base_size:,}",
        f"{format_duration(large_timing.median_seconds)}, {large_peak_bytes / 1e9:.2f} GB",
        f"1x: {format_duration(small_timing.median_seconds)}, {small_peak_bytes / 1e9:.2f} GB",
        time_ratio,
        f"at most {MAX_TIME_RATIO}x, memory {MAX_MEMORY_RATIO}x",
        time_ratio <= MAX_TIME_RATIO and large_peak_bytes <= MAX_MEMORY_RATIO * small_peak_bytes,
        is_equivalent=not get_completed_count
        or tuple(
            get_completed_count(timing.first_output) for timing in (small_timing, large_timing)
        )
        == input_sizes,
        note=f"memory {large_peak_bytes / small_peak_bytes:.2f}x, over all processes; "
        f"each additional item takes {format_duration(marginal_seconds)}",
        runs=get_run_times(timings),
    )


def measure_row(inputs):
    (config, model_options), repeat_count = (
        inputs.get_sevit_config(tiny=True),
        inputs.get_repeat_count(1),
    )
    clip_count, base_seconds, question_count = (
        inputs.scale_input_size(100),
        inputs.scale_input_size(360),
        inputs.scale_input_size(50),
    )
    clip_directories = {
        file_count: inputs.ensure_clip_directory(file_count)
        for file_count in (clip_count, SCALE_FACTOR * clip_count)
    }
    video_paths = {
        duration_seconds: inputs.ensure_long_video(duration_seconds)
        for duration_seconds in (base_seconds, SCALE_FACTOR * base_seconds)
    }
    store = inputs.ensure_store(
        "questions", math.ceil(SCALE_FACTOR * question_count / QUESTIONS_PER_CLIP), "test"
    )
    ensure_vectors(store, config.retriever)
    inputs.reset_home()

    def run_measured_command(*arguments):
        return run_vidray(*arguments, home=inputs.reset_home(), measure_memory=True)

    def run_ingest(file_count):
        return run_measured_command(
            "ingest", clip_directories[file_count], inputs.create_temporary_directory() / "store"
        )

    def run_ask(duration_seconds):
        return run_measured_command(
            "ask", video_paths[duration_seconds], "what is shown?", *model_options
        )

    def run_evaluate(limit):
        # `--workers` forces Ray at both input sizes, so both count its processes' memory.
        options = "--task", "qa", "--workers", 1, "--limit", limit
        return run_measured_command("evaluate", store.location, *options, *model_options)

    yield compare_input_sizes(
        "ingest, clips", clip_count, run_ingest, lambda output: output["clips"], repeat_count
    )
    yield compare_input_sizes("ask, seconds of video", base_seconds, run_ask, None, repeat_count)
    yield compare_input_sizes(
        "evaluate, questions",
        question_count,
        run_evaluate,
        lambda output: output["count"],
        repeat_count,
    )
