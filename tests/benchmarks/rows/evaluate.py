"""Times the `evaluate --task qa` command against a transformers script at the same precision.

Both are given the index's vectors. vidray's cache of frame features starts empty, and fills as
questions share frames. The script has no feature cache, and does not log to MLflow.
"""

import json
import math
import pickle
from pathlib import Path

from commands import run_stock_script, run_vidray
from inputs import ensure_vectors, serialize_stock_settings
from timing import build_speedup_result, get_run_times, time_interleaved

from vidray.schema import convert_table_to_samples
from vidray.tasks import get_task_class

TARGET_SPEEDUP = 2
FRAME_COUNT = 5
QUESTIONS_PER_CLIP = 16
MIN_AGREEMENT = 0.75
"""`MIN_AGREEMENT` is below 1, as half precision reorders nearly tied frames and tokens."""


def measure_row(inputs):
    for question_count in (16, 64):
        yield compare_evaluation(inputs, inputs.scale_input_size(question_count))


def compare_evaluation(inputs, question_count):
    store = inputs.ensure_store("questions", math.ceil(question_count / QUESTIONS_PER_CLIP), "test")
    config, model_options = inputs.get_sevit_config()
    vectors_by_clip = ensure_vectors(store, config.retriever)
    samples = convert_table_to_samples(
        get_task_class("qa")(store, "test", config).select_examples(question_count)
    )
    inputs_by_clip = {
        clip_id: (entry.vectors, list(store.frames(clip_id, "fps").jpegs))
        for clip_id, entry in vectors_by_clip.items()
    }
    examples_path = inputs.create_temporary_directory() / "examples.pickle"
    examples_path.write_bytes(
        pickle.dumps([(sample.text, *inputs_by_clip[sample.clip]) for sample in samples])
    )
    settings_json = serialize_stock_settings(config.with_overrides(test_k=FRAME_COUNT))
    options = [
        "--task",
        "qa",
        "--limit",
        question_count,
        "-k",
        FRAME_COUNT,
        "--selector",
        "topk",
        *model_options,
    ]
    inputs.reset_home()

    calls = {
        "vidray": lambda: run_vidray(
            "evaluate", store.location, *options, home=inputs.reset_home()
        ),
        "peer": lambda: run_stock_script("evaluate", examples_path, settings_json),
    }
    timings = time_interleaved(calls, inputs.get_repeat_count(1))
    prediction_lines = Path(timings["vidray"].first_output["predictions"]).read_text().splitlines()
    peer_output = timings["peer"].first_output
    equal_answer_count = sum(
        json.loads(line)["prediction"].replace(" ", "") == answer.replace(" ", "")
        for line, answer in zip(prediction_lines, peer_output["answers"], strict=True)
    )
    return build_speedup_result(
        f"evaluate, {len(samples)} questions, k={FRAME_COUNT}, cold cache, whole command",
        timings["vidray"].median_seconds,
        f"stock modules in {peer_output['dtype']}",
        timings["peer"].median_seconds,
        TARGET_SPEEDUP,
        is_equivalent=equal_answer_count >= MIN_AGREEMENT * len(samples),
        note=f"{equal_answer_count} of {len(samples)} answers are the same; "
        f"clips: {len(inputs_by_clip)}",
        runs=get_run_times(timings),
    )
