"""Write `data/0.2.0.tar.xz` and `data/0.2.0.json` with the code of release 0.2.0.

The archive holds what users store, made from generated videos and tiny random models. The JSON file
holds what the release itself read from it. With a checkout of the release in `$RELEASE`, run:

    PYTHONPATH=$RELEASE/platform:$RELEASE/pipelines:$RELEASE/serving:$RELEASE/jobs \\
    PYTHONPATH=$PYTHONPATH:$RELEASE/tests:tests python -m compatibility.generate_release_data

The imports below are those of the release. Never regenerate the data to make a test pass.
"""

import csv
import json
import os
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.served import export_model

import vidray
from compatibility import observations
from support.models import random_clip, tiny_blip
from support.serving import local_service
from support.videos import encode, moving_texture
from support.violet import tiny_bert
from vidray_pipelines.index.build import index
from vidray_pipelines.ingest import ingest
from vidray_pipelines.tracking.client import new_client
from vidray_pipelines.train import loop
from vidray_pipelines.train.run import train

VERSION = "0.2.0"
ROOT = Path(f"/tmp/vidray-{VERSION}")
OUTPUT_DIRECTORY = Path(__file__).parent / "data"
COLOR_NAMES = ["red", "green", "blue"]
CLIPS_PER_COLOR = {"train": 4, "val": 1, "test": 1}
DISTINCT_EMBEDDING_COUNT = 251
INTERRUPTED_STEP = 4
"""A step of the second epoch, so that the run has both a best model and optimizer state."""
EXCLUDED_NAMES = {"cache", "zero_to_fp32.py", "zero_to_torch.py"}
"""Derived data, and the scripts that DeepSpeed copies into each checkpoint."""


def write_pretrained_models():
    torch.manual_seed(0)
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8},
        "text_cfg": {"width": 8, "heads": 2, "layers": 1},
    }
    weights_path = Path(
        random_clip(ROOT / "pretrained/clip", config), "open_clip_model.safetensors"
    )
    weights = {name: value.clone() for name, value in load_file(weights_path).items()}
    # Repeating `DISTINCT_EMBEDDING_COUNT` rows makes the 49,408-token `embedding` compressible.
    embedding = weights["token_embedding.weight"]
    embedding[:] = 20 * embedding[torch.arange(len(embedding)) % DISTINCT_EMBEDDING_COUNT]
    save_file(weights, weights_path)
    tiny_blip(ROOT / "pretrained/blip")
    tiny_bert(ROOT / "pretrained/bert")


def write_tinted_video(relative_path, color, seed):
    """Write a video tinted with `color`. Its frames are distinct, so no retrieval scores tie."""
    channel_gains = [1 if channel == color else 0.4 for channel in COLOR_NAMES]
    frames = [(frame * channel_gains).astype(np.uint8) for frame in moving_texture(56, seed=seed)]
    encode(ROOT / relative_path, frames[::4], fps=2, options={"crf": "35"})
    return relative_path


def write_manifest(file_name, rows):
    columns = ["video", "split", "question", "answer", "options", "caption", "start", "end"]
    with (ROOT / file_name).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)
    return ROOT / file_name


def write_store():
    """Write a store of two sources, with a replaced, a rejected and a trimmed clip and an image."""
    rows = []
    for split, clip_count in CLIPS_PER_COLOR.items():
        for clip_index in range(clip_count):
            for color in COLOR_NAMES:
                video_path = write_tinted_video(
                    f"videos/{split}-{color}-{clip_index}.mp4", color, len(rows)
                )
                clip_row = {"video": video_path, "split": split}
                question_row = clip_row | {"question": observations.QUESTIONS[0], "answer": color}
                rows += [
                    question_row,
                    question_row | {"question": "which?", "options": "|".join(COLOR_NAMES)},
                    clip_row | {"caption": f"a {color} screen {clip_index}"},
                ]
    rows.append({"video": "videos/missing.mp4", "caption": "a missing clip"})
    rows.append({"video": observations.QUERY_VIDEO, "split": "test", "start": 1, "end": 4})
    manifest_path = write_manifest("labels.csv", rows)
    ingest(manifest_path, ROOT / "store")
    index(ROOT / "store", model=ROOT / "pretrained/clip")

    write_tinted_video("videos/test-red-0.mp4", "red", seed=100)
    ingest(manifest_path, ROOT / "store")
    write_tinted_video("unlabelled/clip.mp4", "green", seed=101)
    Image.fromarray(moving_texture(1, seed=102)[0]).save(ROOT / "unlabelled/image.png")
    ingest(ROOT / "unlabelled", ROOT / "store")
    index(ROOT / "store", model=ROOT / "pretrained/clip")


def write_library():
    with local_service(model=ROOT / "exports/sevit", library=ROOT / "library") as client:
        client.add(ROOT / observations.QUERY_VIDEO)
        client.add(ROOT / "unlabelled/clip.mp4")
        client.settled(client.upload(ROOT / "labels.csv", "not-a-video.mp4"))
        return observations.describe_library(client)


def run_interrupted_worker(config):
    class InterruptedWorker(loop.Worker):
        def _step(self, parts, anneal):
            if self.step == INTERRUPTED_STEP:
                raise vidray.VidrayError("Interrupted.")
            return super()._step(parts, anneal)

    InterruptedWorker(config["job"], ray.get_runtime_context().get_node_id()).train()


def write_runs(shipped_recipe):
    """Write a finished run of `shipped_recipe`, and an interrupted one differing only in name."""
    finished_run = train(observations.load_run_recipe(shipped_recipe, ROOT, "alias=champion"))
    run_name = f"{shipped_recipe}-interrupted"
    with patch("vidray_pipelines.train.launch.run_worker", run_interrupted_worker):
        try:
            train(observations.load_run_recipe(shipped_recipe, ROOT, f"name={run_name}"))
        except vidray.VidrayError as error:
            assert str(error) == "Interrupted.", error
    [metadata_path] = ROOT.glob(f"home/runs/{run_name}-*/progress.json")
    checkpoint_metadata = json.loads(metadata_path.read_text())
    loss_points = new_client().get_metric_history(finished_run.run_id, "loss")
    return finished_run.model, {
        "finished_run_id": finished_run.run_id,
        "metrics": finished_run.metrics,
        "losses": [point.value for point in sorted(loss_points, key=lambda point: point.step)],
        "interrupted_run_id": checkpoint_metadata["run_id"],
        "interrupted_step": checkpoint_metadata["step"],
    }


def filter_archive_member(member):
    if Path(member.name).name in EXCLUDED_NAMES:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    assert vidray.__version__ == VERSION, vidray.__file__
    os.environ.update(VIDRAY_HOME=str(ROOT / "home"), VIDRAY_PRECISION="fp32", HF_HUB_OFFLINE="1")
    (ROOT / "exports").mkdir(parents=True)
    write_pretrained_models()
    write_store()
    export_model(ROOT / "exports/sevit", f"{ROOT}/pretrained/blip", f"{ROOT}/pretrained/clip")
    expected = {
        "root": str(ROOT),
        "store": observations.describe_store(ROOT / "store"),
        "library": write_library(),
        "runs": {},
    }
    registered_sevit, expected["runs"]["sevit-laptop"] = write_runs("sevit-laptop")
    registered_violet, expected["runs"]["violet-tiny"] = write_runs("violet-tiny")
    shutil.copytree(registered_violet, ROOT / "exports/violet")
    model_paths = {
        model_name: ROOT / model_name for model_name in ("exports/sevit", "exports/violet")
    }
    model_paths["models:/sevit-laptop@champion"] = registered_sevit
    expected["answers"] = {
        model_name: observations.describe_answers(model, ROOT)
        for model_name, model in model_paths.items()
    }
    model_paths["pretrained/clip"] = ROOT / "pretrained/clip"
    expected["hits"] = {
        model_name: observations.describe_hits(ROOT / "store", model)
        for model_name, model in model_paths.items()
    }

    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    (OUTPUT_DIRECTORY / f"{VERSION}.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(OUTPUT_DIRECTORY / f"{VERSION}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(ROOT, ".", filter=filter_archive_member)
    # A test must fail if it follows a recorded path instead of reading its own copy.
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
