"""vidray on three Ray nodes without a shared directory. The tests must run in order."""

import json
import posixpath
import subprocess
from contextlib import suppress
from operator import attrgetter

import mlflow
import psutil
import pytest
import yaml
from pyarrow import fs

import vidray
from support.client import Client
from support.cluster import CLUSTER_ENVIRONMENT, DASHBOARD_URL, REPOSITORY_ROOT
from support.colours import QUESTIONS
from support.nodes import BIN_DIRECTORY, HEAD_ADDRESS, NODE_MOUNT_PATH
from support.processes import wait_until
from support.serving_inputs import write_textured_video
from support.videos import write_video
from vidray.models.encoders import load_encoder
from vidray.store.files import StoreFiles
from vidray.store.vectors import StoredVectors
from vidray_pipelines.tracking.lineage import compute_version_tags

RECIPE_PATH = f"{NODE_MOUNT_PATH}/colours.yaml"
MODEL_URI = "models:/colours@champion"
STEP_COUNT = 60


def read_metric_history(run_id, metric_name):
    metric_points = mlflow.MlflowClient().get_metric_history(run_id, metric_name)
    return [
        (point.step, point.value) for point in sorted(metric_points, key=attrgetter("timestamp"))
    ]


def list_bucket_files(bucket_filesystem, directory, suffix):
    file_infos = bucket_filesystem.get_file_info(
        fs.FileSelector(f"bucket/{directory}", True, recursive=True)
    )
    return [file_info.path for file_info in file_infos if file_info.path.endswith(suffix)]


@pytest.fixture(scope="module")
def run_arguments(manifest_uri):
    return "run", RECIPE_PATH, f"ingest.source={manifest_uri}", "alias=champion"


@pytest.fixture(scope="module")
def baseline_result(ray_cluster, run_arguments):
    return ray_cluster.submit_job(*run_arguments, use_source_tree=True).wait_for_result()


def test_run_from_source_tree_uses_both_nodes(baseline_result, bucket_filesystem):
    assert set(baseline_result["stages"].values()) == {"ran"}
    assert baseline_result["test_metrics"]["accuracy"] == 100
    run_data = mlflow.get_run(baseline_result["run_id"]).data
    assert (run_data.metrics["start/workers"], run_data.metrics["start/nodes"]) == (2, 2)
    assert run_data.tags["vidray.source_digest"] == compute_version_tags()["vidray.source_digest"]
    assert (
        run_data.params["store_fingerprint"] == vidray.Store.open("s3://bucket/store").fingerprint
    )
    assert not list_bucket_files(bucket_filesystem, "checkpoints", ".pt")


def test_run_from_wheel_skips_finished_stages(ray_cluster, run_arguments, baseline_result):
    rerun_result = ray_cluster.submit_job(*run_arguments).wait_for_result()
    assert set(rerun_result.pop("stages").values()) == {"skipped"}
    assert rerun_result == {key: baseline_result[key] for key in rerun_result}


@pytest.mark.parametrize(
    ("override", "expected_hint"),
    [("workers=100", "Ask for 16 or fewer"), ("checkpoint_folder=null", "Set checkpoint_folder")],
)
def test_train_rejects_invalid_override_with_hint(
    ray_cluster, baseline_result, override, expected_hint
):
    job_log = ray_cluster.submit_job("train", RECIPE_PATH, override, "--dry-run").wait_for_failure()
    assert expected_hint in job_log
    assert "Traceback" not in job_log


def test_ingest_rejects_node_local_store(ray_cluster, manifest_uri):
    job = ray_cluster.submit_job("ingest", manifest_uri, f"{NODE_MOUNT_PATH}/store")
    assert "is not shared with the node" in job.wait_for_failure()


def test_evaluate_is_independent_of_worker_count(ray_cluster, baseline_result):
    def predict_test_split(worker_count):
        options = "--task=qa", f"--model={MODEL_URI}", f"--workers={worker_count}"
        result = ray_cluster.submit_job("evaluate", "s3://bucket/store", *options).wait_for_result()
        assert result["metrics"] == baseline_result["test_metrics"]
        jsonl_text = mlflow.artifacts.load_text(f"runs:/{result['run_id']}/predictions.jsonl")
        return [
            (line["id"], line["prediction"]) for line in map(json.loads, jsonl_text.splitlines())
        ]

    # The run of `baseline_result` used two workers.
    assert predict_test_split(1) == predict_test_split(3)


def test_serve_deploy_answers_with_registered_model(ray_cluster, baseline_result, tmp_path):
    config = yaml.safe_load((REPOSITORY_ROOT / "infra" / "serve.yaml").read_text())
    application_arguments = {"model": MODEL_URI, "store": "s3://bucket/store", "uploads": False}
    config["applications"][0]["args"] |= application_arguments
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    def run_serve_command(*arguments):
        command = [BIN_DIRECTORY / "serve", *arguments, f"--address={DASHBOARD_URL}"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def is_running():
        status_output = run_serve_command("status")
        assert "DEPLOY_FAILED" not in status_output, status_output
        return "status: RUNNING" in status_output

    run_serve_command("deploy", tmp_path / "serve.yaml")
    try:
        wait_until(is_running, 400)
        auth_headers = {"Authorization": f"Bearer {CLUSTER_ENVIRONMENT['VIDRAY_API_KEY']}"}
        with Client(f"http://{HEAD_ADDRESS}:8000", headers=auth_headers) as client:
            clip_id = next(
                video_info["id"]
                for video_info in client.request_json("GET", "/v1/videos")["videos"]
                if "blue" in video_info["id"]
            )
            assert client.ask_question(clip_id, QUESTIONS[0])["answer"] == "blue"
    finally:
        run_serve_command("shutdown", "--yes")
    video_path = write_video(tmp_path / "green.mp4", [(30, 200, 30)] * 2)
    rows = [{"video": str(video_path), "question": QUESTIONS[0]}]
    assert mlflow.pyfunc.load_model(MODEL_URI).predict(rows)["answer"].tolist() == ["green"]


def test_train_recovers_from_worker_driver_node_and_mlflow_failures(
    ray_cluster, mlflow_server, bucket_filesystem, baseline_result
):
    def read_checkpoint_metadata():
        for path in list_bucket_files(bucket_filesystem, "checkpoints", "progress.json"):
            checkpoint_files = StoreFiles.from_location(f"s3://{posixpath.dirname(path)}")
            return json.loads(checkpoint_files.read_mutable_file("progress.json"))
        return {"step": 0}

    def wait_for_checkpoint(job):
        initial_step = read_checkpoint_metadata()["step"]
        job.wait_until(lambda: read_checkpoint_metadata()["step"] > initial_step)

    command = "train", RECIPE_PATH, "name=broken"
    wait_for_checkpoint(job := ray_cluster.submit_job(*command))
    ray_cluster.worker_nodes[0].find_processes("ray::RayTrainWorker")[0].kill()
    wait_for_checkpoint(job)
    for driver_process in ray_cluster.nodes[0].find_processes("name=broken"):
        with suppress(psutil.NoSuchProcess):
            driver_process.kill()
    job.wait_for_failure()
    run_id = read_checkpoint_metadata()["run_id"]

    wait_for_checkpoint(job := ray_cluster.submit_job(*command))
    ray_cluster.worker_nodes[0].kill_node()
    mlflow_server.kill_process()
    job.wait_until(lambda: read_checkpoint_metadata()["step"] == STEP_COUNT)
    mlflow_server.start_process()
    result = job.wait_for_result()

    assert result["run_id"] == run_id
    assert mlflow.get_run(run_id).info.status == "FINISHED"
    worker_counts = read_metric_history(run_id, "start/workers")
    assert (worker_counts[0], worker_counts[-1][1]) == ((0, 2), 1)
    assert 0 < worker_counts[-2][0] < worker_counts[-1][0] < STEP_COUNT
    for metric_name in ("loss", "learning_rate"):
        expected_values = dict(read_metric_history(baseline_result["run_id"], metric_name))
        metric_points = read_metric_history(run_id, metric_name)
        assert [value for _, value in metric_points] == pytest.approx(
            [expected_values[step] for step, _ in metric_points], abs=1e-3
        )
        # A killed driver loses the metrics that it buffered during its last second.
        assert {step for step, _ in metric_points} >= set(
            range(worker_counts[-2][0] + 1, STEP_COUNT + 1)
        )


def test_ingest_and_index_process_each_clip_once_after_node_failure(
    ray_cluster, bucket_filesystem, tmp_path
):
    video_paths = [
        write_textured_video(tmp_path / f"{seed:03}.mp4", 20, seed=seed) for seed in range(160)
    ]
    fs.copy_files(str(tmp_path), "bucket/many", destination_filesystem=bucket_filesystem)

    def run_job_with_node_failure(directory, process_title, *arguments):
        ray_cluster.add_missing_workers()
        job = ray_cluster.submit_job(*arguments)
        failing_node = ray_cluster.worker_nodes[-1]
        job.wait_until(
            lambda: (
                failing_node.find_processes(process_title)
                and list_bucket_files(bucket_filesystem, directory, ".arrow")
            )
        )
        failing_node.kill_node()
        return job.wait_for_result()

    store_location = "s3://bucket/many-store"
    report = run_job_with_node_failure(
        "many-store/shards", "_run_batch_task", "ingest", "s3://bucket/many", store_location
    )
    assert (report["clips"], report["rejected"]) == (len(video_paths), [])
    run_job_with_node_failure(
        "many-store/vectors",
        "_ModelActor",
        "index",
        store_location,
        f"--model={NODE_MOUNT_PATH}/clip",
    )
    store = vidray.Store.open(store_location)
    encoder = load_encoder(str(ray_cluster.image_directory / "clip"))
    clip_vectors = list(StoredVectors(store, encoder.encoder_id).read_vectors())
    assert sorted(entry.clip for entry in clip_vectors) == sorted(store.clips()["id"].to_pylist())
    assert [len(entry.vectors) for entry in clip_vectors] == [20] * len(video_paths)
