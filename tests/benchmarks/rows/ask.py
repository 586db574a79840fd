"""Times the `ask` command against a stock script, for a video's first and second question.

Both read one frame per second, and answer from the top `FRAME_COUNT` by the same beam search.
vidray starts from an empty `VIDRAY_HOME`, with the weights downloaded.
"""

from functools import partial

from commands import run_stock_script, run_vidray
from inputs import serialize_stock_settings
from timing import build_speedup_result, get_run_times, time_interleaved

QUESTIONS = {"first": "what is the animal doing?", "next": "what is someone cutting?"}
TARGET_SPEEDUPS = {"first": 4, "next": 10}
FRAME_COUNT = 5


def measure_row(inputs):
    duration_seconds = inputs.scale_input_size(180, minimum=2 * FRAME_COUNT)
    video_path = inputs.ensure_montage("web", duration_seconds)
    config, model_options = inputs.get_sevit_config()
    settings_json = serialize_stock_settings(config.with_overrides(test_k=FRAME_COUNT))
    home_directories = []

    def run_vidray_ask(question_name):
        if question_name == "first":
            home_directories.append(inputs.create_temporary_directory())
        options = ["-k", FRAME_COUNT, "--selector", "topk", *model_options]
        return run_vidray(
            "ask", video_path, QUESTIONS[question_name], *options, home=home_directories[-1]
        )

    def run_stock_ask(question_name):
        return run_stock_script(
            "ask",
            video_path,
            QUESTIONS[question_name],
            settings_json,
            home_directories[-1] / "stock.npy",
        )

    implementations = {"vidray": run_vidray_ask, "peer": run_stock_ask}
    calls = {
        f"{implementation} {question_name}": partial(run_ask, question_name)
        for question_name in QUESTIONS
        for implementation, run_ask in implementations.items()
    }
    timings = time_interleaved(calls, inputs.get_repeat_count(1))

    def build_result(question_name, peer_name, peer_question_name, target_ratio):
        vidray_output, peer_output = (
            timings[f"vidray {question_name}"].first_output,
            timings[f"peer {question_name}"].first_output,
        )
        slot_indices = [int(frame["seconds"] + 1e-3) for frame in vidray_output["evidence"]]
        return build_speedup_result(
            f"ask, {question_name} question, {duration_seconds} s of video",
            timings[f"vidray {question_name}"].median_seconds,
            peer_name,
            timings[f"peer {peer_question_name}"].median_seconds,
            target_ratio,
            # vidray and the script sample different frames of each second, so answers may differ.
            is_equivalent=len(slot_indices) == len(peer_output["slots"])
            and peer_output["frames"] == duration_seconds,
            note=f"answers {vidray_output['answer']!r} and {peer_output['answer']!r}; "
            f"{len(set(slot_indices) & set(peer_output['slots']))} of {FRAME_COUNT} "
            "seconds of evidence in common",
            runs=get_run_times(timings),
        )

    # A script without a cache takes the same time for every question.
    for question_name, target_ratio in TARGET_SPEEDUPS.items():
        yield build_result(question_name, "stock script", "first", target_ratio)
    yield build_result("next", "stock script that saved its vectors", "next", None)
