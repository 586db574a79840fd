import csv
import json
import os
from contextlib import ExitStack

import pytest
import yaml
from pyarrow import fs

import vidray_pipelines
from support import s3
from support.cluster import CLUSTER_ENVIRONMENT, Cluster, MlflowServer, install_wheel
from support.colours import COLOURS, QUESTIONS
from support.models import create_tiny_blip, create_tiny_clip_model
from support.nodes import BRIDGE_ADDRESS, NODE_MOUNT_PATH, create_bridge
from support.videos import write_video

CLIPS_PER_COLOR = {"train": 10, "val": 1, "test": 8}


@pytest.fixture(scope="session")
def bucket_filesystem(tmp_path_factory):
    """The file system of `s3://bucket`. Subprocesses access it through environment variables."""
    create_bridge()
    os.environ.update(CLUSTER_ENVIRONMENT)
    with s3.run_s3_server(tmp_path_factory.mktemp("s3"), BRIDGE_ADDRESS) as build_uri:
        os.environ.update(s3.build_aws_environment(build_uri("")))
        yield fs.FileSystem.from_uri("s3://bucket")[0]


@pytest.fixture(scope="session")
def mlflow_server(bucket_filesystem, tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    server.start_process()
    yield server
    server.kill_process()


@pytest.fixture(scope="session")
def ray_cluster(bucket_filesystem, mlflow_server, tmp_path_factory):
    """A cluster with two worker nodes, and a head node without CPUs that runs the drivers."""
    cluster_directory = tmp_path_factory.mktemp("cluster")
    image_directory = cluster_directory / "image"
    install_wheel(image_directory / "site")
    create_tiny_clip_model(image_directory / "clip")
    create_tiny_blip(image_directory / "blip")
    config_path = image_directory / "blip" / "config.json"
    blip_config = json.loads(config_path.read_text())
    blip_config["text_config"] |= {"hidden_dropout_prob": 0.1}
    config_path.write_text(json.dumps(blip_config))
    model_settings = {
        "generator": f"{NODE_MOUNT_PATH}/blip",
        "retriever": f"{NODE_MOUNT_PATH}/clip",
        "max_output_tokens": 3,
    }
    recipe = {
        "extends": "sevit-mar",
        "store": "s3://bucket/store",
        "checkpoint_folder": "s3://bucket/checkpoints",
        "checkpoint_steps": 7,
        "epochs": 4,
        "batch_size": 4,
        "model": model_settings | {"train_k": 2, "test_k": 2},
        "optimizer": {"learning_rate": 2e-3},
    }
    (image_directory / "colours.yaml").write_text(yaml.safe_dump(recipe))
    variable_prefixes = (
        "AWS_",
        "VIDRAY_PRECISION",
        *CLUSTER_ENVIRONMENT,
        *vidray_pipelines.LIBRARY_DEFAULTS,
    )
    environment = {
        key: value for key, value in os.environ.items() if key.startswith(variable_prefixes)
    }
    with ExitStack() as stack:
        cluster = Cluster(cluster_directory, image_directory, environment)
        stack.callback(cluster.close)
        cluster.add_missing_workers()
        mlflow_server.wait_until_listening()
        yield cluster


@pytest.fixture(scope="session")
def manifest_uri(bucket_filesystem, tmp_path_factory):
    """The URI of a manifest of solid-color clips in the bucket."""
    corpus_directory, manifest_rows = tmp_path_factory.mktemp("corpus"), []
    for rotation_offset, (split, clip_count) in enumerate(CLIPS_PER_COLOR.items()):
        for color_name, rgb in COLOURS.items():
            for clip_index in range(clip_count):
                frame_colors = [
                    [channel + clip_index - 3 * second for channel in rgb] for second in range(3)
                ]
                # Rotate the frames, since identical videos in two splits would be rejected.
                frame_colors = frame_colors[rotation_offset:] + frame_colors[:rotation_offset]
                video_path = write_video(
                    corpus_directory / f"{split}-{color_name}-{clip_index}.mp4", frame_colors, fps=2
                )
                manifest_rows += [
                    (video_path.name, question, color_name, split) for question in QUESTIONS
                ]
    with (corpus_directory / "questions.csv").open("w") as file:
        csv.writer(file).writerows([("video", "question", "answer", "split"), *manifest_rows])
    fs.copy_files(str(corpus_directory), "bucket/corpus", destination_filesystem=bucket_filesystem)
    return "s3://bucket/corpus/questions.csv"
