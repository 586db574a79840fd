"""The inputs of the benchmark rows, which are generated once and cached in the work directory."""

import csv
import json
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from commands import run_vidray

from vidray import Store
from vidray.models.export_checksums import write_description
from vidray.models.sevit.config import SevitConfig
from vidray.models.weights import resolve_model_file
from vidray.schema import FrameSettings

SHOT_SECONDS = 6
LOOP_SECONDS = 60
WEB_CLIP_SECONDS = 15


@dataclass(frozen=True)
class EncodingProfile:
    """The FFmpeg `filters` for each shot, and the x264 options in `encoding`."""

    filters: str
    encoding: str


ENCODING_PROFILES = {
    # Phone videos have one keyframe per second, no B-frames, noise and a high bit rate.
    "phone": EncodingProfile("scale=1920:1080,fps=30,noise=alls=6:allf=t", "-g 30 -bf 0 -b:v 17M"),
    "long-gop": EncodingProfile("scale=1280:720,fps=30", "-g 300 -sc_threshold 0 -crf 23"),
    "web": EncodingProfile("scale=640:360,fps=30", "-crf 23"),
    # Low resolution, since a peer may have to decode every frame of a one-hour video.
    "small": EncodingProfile("scale=256:144,fps=15", "-crf 23"),
}


class BenchmarkInputs:
    def __init__(self, options):
        self.options = options
        self.video_directory, self.work_directory = options.videos.resolve(), options.work.resolve()
        self.is_tiny = options.tiny

    def scale_input_size(self, base_size, minimum=1):
        return max(minimum, round(base_size * self.options.size))

    def get_repeat_count(self, default_count):
        return self.options.repeats or default_count

    def create_temporary_directory(self):
        """Return a new empty directory, which is deleted when the row ends."""
        return Path(tempfile.mkdtemp(dir=self.options.scratch))

    def list_clips(self, directory):
        return sorted(
            path for path in (self.video_directory / directory).iterdir() if path.is_file()
        )

    def ensure_montage(self, profile_name, duration_seconds):
        """Return a video of concatenated real clips, encoded with the profile `profile_name`."""

        def encode_montage(output_path):
            shot_paths = list(
                islice(
                    cycle(self.list_clips("msvd/videos")), 2 * duration_seconds // SHOT_SECONDS + 1
                )
            )
            input_arguments = [
                argument
                for shot_path in shot_paths
                for argument in ("-t", SHOT_SECONDS, "-i", shot_path)
            ]
            shot_indices = range(len(shot_paths))
            filter_graph = "".join(
                f"[{i}:v]{ENCODING_PROFILES[profile_name].filters},setsar=1[s{i}];"
                for i in shot_indices
            )
            filter_graph += "".join(f"[s{i}]" for i in shot_indices) + f"concat=n={len(shot_paths)}"
            codec_options = "-c:v libx264 -preset veryfast -pix_fmt yuv420p "
            codec_options += ENCODING_PROFILES[profile_name].encoding
            _run_ffmpeg(
                *input_arguments,
                "-filter_complex",
                filter_graph,
                "-an",
                "-t",
                duration_seconds,
                *codec_options.split(),
                output_path,
            )

        return self.ensure_cached_path(f"{profile_name}-{duration_seconds}s.mp4", encode_montage)

    def ensure_long_video(self, duration_seconds):
        """Return a video of `duration_seconds` that loops a montage without re-encoding."""
        montage_path = self.ensure_montage("small", LOOP_SECONDS)
        loop_arguments = [
            "-stream_loop",
            math.ceil(duration_seconds / LOOP_SECONDS),
            "-i",
            montage_path,
            "-t",
            duration_seconds,
        ]
        return self.ensure_cached_path(
            f"looped-{duration_seconds}s.mp4",
            lambda output_path: _run_ffmpeg(*loop_arguments, "-c", "copy", output_path),
        )

    def ensure_clip_directory(self, clip_count, full_rate=False):
        """Return a directory of `clip_count` real clips, made distinct by a numbered MP4 box.

        The source clips have 3 frames per second. With `full_rate` they have 30, as in WebVid.
        """

        def split_montage(directory):
            directory.mkdir()
            montage_path = self.ensure_montage("web", 12 * WEB_CLIP_SECONDS)
            for start_seconds in range(0, 12 * WEB_CLIP_SECONDS, WEB_CLIP_SECONDS):
                input_arguments = ["-ss", start_seconds, "-t", WEB_CLIP_SECONDS, "-i", montage_path]
                _run_ffmpeg(
                    *input_arguments, "-preset", "veryfast", directory / f"{start_seconds}.mp4"
                )

        def copy_clips(directory):
            directory.mkdir()
            source_paths = [*self.list_clips("msrvtt/videos"), *self.list_clips("unshrunk")]
            source_paths = (
                self.list_clips(self.ensure_cached_path("web-clips", split_montage))
                if full_rate
                else source_paths
            )
            source_paths = [path for path in source_paths if path.suffix == ".mp4"]
            for clip_index, path in zip(range(clip_count), cycle(source_paths), strict=False):
                padding_box = struct.pack(">I4sQ", 16, b"free", clip_index)
                (directory / f"{clip_index:06d}.mp4").write_bytes(path.read_bytes() + padding_box)

        return self.ensure_cached_path(f"{'web-' * full_rate}clips-{clip_count}", copy_clips)

    def ensure_store(self, label_kind, clip_count, split):
        """Return a store of the first `clip_count` clips with their labels of `label_kind`."""
        dataset_directory, store_name = (
            self.video_directory / "msrvtt",
            f"{label_kind}-{clip_count}-{split}",
        )

        def ingest_labels(store_directory):
            with (dataset_directory / f"{label_kind}.csv").open(newline="") as file:
                rows = list(csv.DictReader(file))
            selected_videos = list(dict.fromkeys(row["video"] for row in rows))[:clip_count]
            manifest_path = self.work_directory / f"{store_name}.jsonl"
            with manifest_path.open("w") as file:
                for row in rows:
                    if row["video"] in selected_videos:
                        overrides = {"video": str(dataset_directory / row["video"]), "split": split}
                        print(json.dumps(row | overrides), file=file)
            run_vidray(
                "ingest", manifest_path, store_directory, home=self.create_temporary_directory()
            )

        return Store.open(self.ensure_cached_path(store_name, ingest_labels))

    def reset_home(self):
        """Return a `VIDRAY_HOME` with an empty cache and an existing MLflow database."""
        script = "from vidray_pipelines.tracking import start_run\nwith start_run('', {}): pass"
        home_directory = self.work_directory / "home"
        if not (home_directory / "mlflow").exists():
            home_assignment = f"import os\nos.environ['VIDRAY_HOME'] = {str(home_directory)!r}\n"
            subprocess.run([sys.executable, "-c", home_assignment + script], check=True)
        shutil.rmtree(home_directory / "cache", ignore_errors=True)
        return home_directory

    def get_sevit_config(self, tiny=False):
        """Return the SeViT config with local weights (random if `tiny`), and its CLI options."""
        if not (tiny or self.is_tiny):
            config = SevitConfig()
            generator_directory = resolve_model_file(config.generator, "config.json").parent
            retriever_directory = resolve_model_file(
                config.retriever, "open_clip_config.json"
            ).parent
            return config.with_overrides(
                generator=str(generator_directory), retriever=str(retriever_directory)
            ), []

        # Random weights never emit the end token, so set `max_output_tokens` to a typical length.
        config = SevitConfig(generator="blip", retriever="clip", max_output_tokens=3)

        def export_tiny_model(directory):
            from support.models import create_tiny_blip, create_tiny_clip_model

            create_tiny_clip_model(directory / "clip")
            create_tiny_blip(directory / "blip")
            write_description(config, FrameSettings(), directory)

        directory = self.ensure_cached_path("tiny-sevit", export_tiny_model)
        return config.resolve_export_paths(directory), ["--model", directory]

    def ensure_cached_path(self, file_name, create_output):
        """Return the cached path `file_name`, created atomically by `create_output` if missing."""
        path = self.work_directory / file_name
        if not path.exists():
            print(f"Making {path}", file=sys.stderr)
            partial_path = self.create_temporary_directory() / file_name
            create_output(partial_path)
            partial_path.rename(path)
        return path


def ensure_vectors(store, retriever):
    """Return the `retriever` vectors of `store` by clip id. Embed missing ones in this process."""
    import numpy as np

    from vidray.models.encoders import load_encoder
    from vidray.store.vectors import ClipVectors, StoredVectors

    stored_vectors = StoredVectors(store, load_encoder(retriever).encoder_id)
    if missing_shards := stored_vectors.find_missing_shards():
        stored_vectors.write_description()
        embed_images = load_encoder(retriever).embed_images
        for shard in missing_shards:
            clips = store.read_shard(shard, "fps")
            stored_vectors.write_shard(
                shard,
                [
                    ClipVectors(clip_id, np.array(frames.seconds), embed_images(frames.jpegs))
                    for clip_id, frames in clips
                ],
            )
    return {clip_vectors.clip: clip_vectors for clip_vectors in stored_vectors.read_vectors()}


def serialize_stock_settings(config):
    """Return, as JSON, `config` and the runtime settings that a stock script must match."""
    from vidray.models.encoders import GENERIC_QUESTIONS
    from vidray.runtime.devices import get_default_device, resolve_dtype
    from vidray_pipelines.cluster import count_local_cores

    device = get_default_device()
    runtime_settings = {
        "generic_questions": GENERIC_QUESTIONS,
        "threads": count_local_cores(),
        "device": str(device),
        "dtype": str(resolve_dtype(device)).removeprefix("torch."),
    }
    return json.dumps(config.model_dump() | runtime_settings)


def _run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *map(str, arguments)], check=True)
