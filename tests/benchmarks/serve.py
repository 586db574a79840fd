"""Measures the service's latency, throughput and resource leaks over loopback.

    PYTHONPATH=tests python tests/benchmarks/serve.py latency|load|leaks VIDEOS

VIDEOS is a directory of MP4 files; those of 10 s or more are used. Each run uses a new VIDRAY_HOME.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import ray

import vidray
from support.client import Client, generate_traffic
from support.processes import find_processes, wait_until
from support.serving_inputs import write_textured_video
from vidray.models.generators import BLIP_VQA
from vidray_serving import ServeSettings, start

QUESTIONS = [
    "what is the person in the video doing?",
    "where does this take place?",
    "what color is the background?",
    "how many people are there?",
]
FRAME_COUNT = 10


def print_measurements(**measurements):
    print(json.dumps(measurements, default=float), flush=True)


def time_call(function, *arguments, **keywords):
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start_time, result


def summarize_latencies(latency_seconds):
    return {"n": len(latency_seconds)} | {
        name: round(float(np.percentile(latency_seconds, percentile)), 3)
        for name, percentile in (("min", 0), ("p50", 50), ("p99", 99), ("max", 100))
    }


def find_long_videos(video_directory, max_count):
    paths = []
    for path in sorted(video_directory.glob("*.mp4")):
        if (
            len(paths) < max_count
            and len(vidray.read_frames(path, short_side=16).seconds) >= FRAME_COUNT
        ):
            paths.append(path)
    return paths


def measure_latency(client, video_directory):
    """Time sequential `client` questions, then transformers on the same `FRAME_COUNT` frames."""
    video_paths = find_long_videos(video_directory, 6)
    warm_up_video, *video_ids = [client.add_video(path) for path in video_paths]
    client.ask_question(warm_up_video, QUESTIONS[0])
    new_frame_seconds, cached_frame_seconds, samples = [], [], []
    for index, video_id in enumerate(video_ids):
        cache_miss_count = client.get_metric("vidray_feature_cache_misses_total")
        question = QUESTIONS[index % len(QUESTIONS)]
        latency_seconds, response = time_call(
            client.ask_question, video_id, question, k=FRAME_COUNT
        )
        cached_frame_seconds += [
            time_call(client.ask_question, video_id, question, k=FRAME_COUNT)[0] for _ in range(3)
        ]
        # A static shot has duplicate frames, whose cache hits would lower the latency.
        if client.get_metric("vidray_feature_cache_misses_total") - cache_miss_count == FRAME_COUNT:
            new_frame_seconds.append(latency_seconds)
            frame_urls = (
                f"/v1/frames/{video_id}?seconds={frame['seconds']}"
                for frame in response["evidence"]
            )
            samples.append((question, [client.get(path).content for path in frame_urls]))
    print_measurements(
        new_frames=summarize_latencies(new_frame_seconds),
        used_frames=summarize_latencies(cached_frame_seconds),
    )

    long_video = write_textured_video(Path(os.environ["VIDRAY_HOME"]) / "long.mp4", seconds=600)
    upload_id = client.upload_video(long_video)
    wait_until(lambda: client.get_video(upload_id)["progress"])
    concurrent_seconds = [
        time_call(client.ask_question, video_ids[0], QUESTIONS[0], k=FRAME_COUNT)[0]
        for _ in range(6)
    ]
    print_measurements(
        used_frames_while_indexing=summarize_latencies(concurrent_seconds),
        upload=client.get_video(upload_id)["status"],
    )
    ray.shutdown()

    stock_seconds = list(time_stock_answers(samples[:2]))
    speedups = [
        round(np.median(stock_seconds) / np.median(served_seconds), 1)
        for served_seconds in (new_frame_seconds, cached_frame_seconds)
    ]
    print_measurements(stock=summarize_latencies(stock_seconds), speed_ups=speedups)


def time_stock_answers(samples):
    import torch
    from PIL import Image
    from transformers import BlipForQuestionAnswering, BlipProcessor

    processor = BlipProcessor.from_pretrained(BLIP_VQA)
    model = BlipForQuestionAnswering.from_pretrained(BLIP_VQA, dtype=torch.float32).eval()

    @torch.inference_mode()
    def generate_answer(question, jpegs):
        images = [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in jpegs]
        inputs = processor(images, [question] * len(images), return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=32)

    generate_answer(samples[0][0], samples[0][1][:1])
    for question, jpegs in samples:
        yield time_call(generate_answer, question, jpegs)[0]


def measure_load(client, video_directory, client_count=12):
    """Send questions from `client_count` threads while replicas are added and killed."""
    video_ids = [client.add_video(path) for path in find_long_videos(video_directory, 2)]
    cases = [(video, question) for video in video_ids for question in QUESTIONS]
    expected_responses = [client.ask_question(*case) for case in cases]

    def send_question(index):
        case = index % len(cases)
        seconds, response = time_call(client.ask_question, *cases[case])
        return seconds, case, response

    def count_generator_replicas():
        time.sleep(1)
        return client.get_metric("vidray_replicas", deployment="Generator")

    def measure_phase(phase_name, wait_for_end):
        start_index = len(request_results)
        seconds, _ = time_call(wait_for_end)
        latencies = [result[0] for result in request_results[start_index:]]
        print_measurements(
            phase=phase_name,
            seconds=round(seconds),
            per_second=len(latencies) / seconds,
            **summarize_latencies(latencies),
        )

    def get_evidence_times(response):
        return {frame["seconds"] for frame in response["evidence"]}

    def kill_replicas():
        video_ids.append(
            client.upload_video(write_textured_video(Path(os.environ["VIDRAY_HOME"]) / "a.mp4", 2))
        )
        for process in (find_processes(":Generator")[0], *find_processes("IndexShard")):
            process.kill()
        wait_until(lambda: count_generator_replicas() == 1)
        wait_until(lambda: count_generator_replicas() == 2, 120)

    with generate_traffic(send_question, client_count) as request_results:
        measure_phase(
            "from 1 replica to 2", lambda: wait_until(lambda: count_generator_replicas() == 2, 120)
        )
        measure_phase("2 replicas", lambda: time.sleep(25))
        measure_phase("a generator and the index killed", kill_replicas)
    print_measurements(
        answers=len(request_results),
        other_text=sum(
            response["answer"] != expected_responses[case]["answer"]
            for _, case, response in request_results
        ),
        other_frames=sum(
            get_evidence_times(response) != get_evidence_times(expected_responses[case])
            for _, case, response in request_results
        ),
        lost=sum(
            client.wait_until_indexed(video_id)["status"] != "ready"
            or video_id not in client.get_searchable_ids()
            for video_id in video_ids
        ),
        seconds_back_to_1=round(
            time_call(wait_until, lambda: count_generator_replicas() == 1, 120)[0]
        ),
    )


def measure_footprint():
    """Return the size of `VIDRAY_HOME` and the private memory of the service's processes."""
    memory_mb = {}
    for process in find_processes(""):
        with suppress(psutil.Error):
            process_name = (
                Path(process.cmdline()[0].split()[0]).name.split(".")[0].rpartition(":")[2]
            )
            memory_info = process.memory_info()
            memory_mb[process_name] = (
                memory_mb.get(process_name, 0) + (memory_info.rss - memory_info.shared) // 10**6
            )
    files = [path for path in Path(os.environ["VIDRAY_HOME"]).rglob("*") if path.is_file()]
    disk_bytes = sum(path.stat().st_size for path in files)
    return {"disk_bytes": disk_bytes, "memory_mb": sum(memory_mb.values()), "by_process": memory_mb}


def measure_leaks(client, video_directory, round_count=200, warm_up_count=10):
    """Upload, query and delete `round_count` distinct videos, and then fuzz the HTTP API."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        for round_index in range(-warm_up_count, round_count):
            if round_index % 100 == 0:
                print_measurements(rounds=round_index, **measure_footprint())
            video_id = client.add_video(
                write_textured_video(
                    Path(temporary_directory) / "a.mp4", 2, seed=warm_up_count + round_index
                )
            )
            client.ask_question(video_id, QUESTIONS[round_index % len(QUESTIONS)], k=1)
            client.delete(f"/v1/videos/{video_id}").raise_for_status()
        print_measurements(rounds=round_count, **measure_footprint())
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{client.url}/openapi.json",
        ]
        options = ["--checks", "not_a_server_error", "--max-examples", "30"]
        subprocess.run([*command, *options], cwd=temporary_directory, stdout=sys.stderr, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["latency", "load", "leaks"])
    parser.add_argument("videos", type=Path)
    parser.add_argument("--model", help="for load and leaks, in place of the default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["VIDRAY_HOME"]:
        settings = ServeSettings(model=arguments.model, downscale_seconds=5)
        seconds, url = time_call(start, settings, port=0)
        print_measurements(seconds_to_start=round(seconds))
        try:
            globals()[f"measure_{arguments.benchmark}"](Client(url), arguments.videos)
        finally:
            ray.shutdown()
