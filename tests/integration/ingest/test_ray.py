"""Ingest on Ray, and as a command that is killed or runs out of disk space."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.processes import wait_until
from support.stores import read_colors, read_store_content, write_color_video
from support.web import create_response, run_web_server
from vidray.errors import StoreError
from vidray.frames.decode import read_jpegs
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.schema import FrameSettings
from vidray.store import Store
from vidray_pipelines.ingest import DownloadPolicy, decoding, ingest, pipeline

COMMAND = [sys.executable, "-m", "vidray_jobs"]
COLORS = ["rg", "gbb", "b", "rrgb"]
CLIP_COUNT = 80


def run_vidray_command(*arguments, **subprocess_options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **subprocess_options
    )


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for index in range(CLIP_COUNT):
        if index < len(COLORS):
            write_color_video(directory / f"{index:02}.mp4", COLORS[index])
        else:
            shutil.copy(directory / f"{index % len(COLORS):02}.mp4", directory / f"{index:02}.mp4")
    (directory / "broken.mp4").write_bytes(b"not a video")
    return directory


@pytest.fixture(scope="module")
def reference_store(cluster, video_directory, tmp_path_factory):
    report = ingest(video_directory, tmp_path_factory.mktemp("store"))
    assert (report.clips, [reject.id for reject in report.rejected]) == (CLIP_COUNT, ["broken.mp4"])
    return Store.open(report.store)


def test_ray_workers_store_decoder_output(reference_store, video_directory):
    assert len(reference_store.shards()) > 1
    for index in range(CLIP_COUNT):
        expected_clip = read_jpegs(video_directory / f"{index:02}.mp4", FrameSettings())
        assert reference_store.frames(f"{index:02}.mp4", "count") == expected_clip.get_view("count")


def test_per_host_limit_applies_across_workers(cluster, video_directory, tmp_path):
    with run_web_server() as server:
        manifest_rows = ["video,caption"]
        for index in range(12):
            response_body = (video_directory / f"{index:02}.mp4").read_bytes()
            server.routes[f"/{index}"] = [create_response(response_body, delay_seconds=0.3)]
            manifest_rows.append(f"{server.get_url(f'/{index}')},{COLORS[index % len(COLORS)]}")
        (tmp_path / "urls.csv").write_text("\n".join(manifest_rows))
        policy = DownloadPolicy(allow_private=True, per_host=2)
        assert ingest(tmp_path / "urls.csv", tmp_path / "store", downloads=policy).clips == 12
    assert server.max_active_count == 2
    store = Store.open(tmp_path / "store")
    assert all(
        read_colors(store, row["clip"]) == row["text"] for row in store.samples().to_pylist()
    )


def test_decoder_crash_and_hang_reject_only_their_files(cluster, tmp_path, monkeypatch):
    tests_directory = str(Path(__file__).parents[2])

    def create_faulty_decoder():
        sys.path.append(tests_directory)
        from support import faulty_decoder

        return IsolatedDecoder(faulty_decoder.read_clip_with_fault)

    expected_colors = {"a.mp4": "rg", "i.mp4": "b", "z.mp4": "gr"}
    for file_name, colors in (expected_colors | {"hang.mp4": "r", "segfault.mp4": "r"}).items():
        write_color_video(tmp_path / "videos" / file_name, colors)
    monkeypatch.setattr(decoding, "get_process_decoder", create_faulty_decoder)
    # Use one task, so that the faulty and the valid files share a decoder.
    monkeypatch.setattr(
        "vidray_pipelines.ingest.plan.compute_task_lengths", lambda work_bytes, _: [len(work_bytes)]
    )
    report = ingest(tmp_path / "videos", tmp_path / "store", timeout_seconds=2)
    assert {reject.id: reject.reason for reject in report.rejected} == {
        "hang.mp4": "decoder hung: no progress for 2 s",
        "segfault.mp4": "decoder crashed: Segmentation fault",
    }
    store = Store.open(tmp_path / "store")
    assert {
        clip_id: read_colors(store, clip_id) for clip_id in store.clips()["id"].to_pylist()
    } == expected_colors


def test_worker_write_error_is_raised_in_driver(cluster, video_directory, tmp_path, monkeypatch):
    def decode_with_blocked_shards(*arguments):
        (tmp_path / "shards").touch()
        decoding.decode_pending_clips(*arguments)

    monkeypatch.setattr(pipeline, "decode_pending_clips", decode_with_blocked_shards)
    with pytest.raises(StoreError, match=r"^Cannot write"):
        ingest(video_directory / "00.mp4", tmp_path)


def test_killed_ingest_resumes_with_same_content(reference_store, video_directory, tmp_path):
    process = psutil.Popen([*COMMAND, "ingest", str(video_directory), str(tmp_path)])
    while not (finished_shards := list(tmp_path.glob("shards/*.arrow"))):
        assert process.poll() is None
        time.sleep(0.01)
    process.suspend()
    with pytest.raises(StoreError, match="Another ingest"):
        ingest(video_directory, tmp_path)
    for descendant in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()

    assert ingest(video_directory, tmp_path).processed < CLIP_COUNT
    resumed_store = Store.open(tmp_path)
    assert {shard.stem for shard in finished_shards} <= set(resumed_store.shards())
    assert read_store_content(resumed_store) == read_store_content(reference_store)
    assert resumed_store.fingerprint == reference_store.fingerprint
    assert not list(tmp_path.rglob("*.partial"))


def test_terminated_ingest_deletes_temporary_files(video_directory, tmp_path):
    (temporary_directory := tmp_path / "temporary").mkdir()
    command = [*COMMAND, "ingest", str(video_directory), str(tmp_path / "store")]
    with subprocess.Popen(
        command, env=os.environ | {"TMPDIR": str(temporary_directory)}
    ) as process:
        wait_until(lambda: len(list(temporary_directory.glob("vidray-ingest-*"))) > 1)
        process.terminate()
    assert (process.returncode, list(temporary_directory.iterdir())) == (143, [])


def test_command_without_ray_writes_same_store_and_prints_json(
    reference_store, video_directory, tmp_path
):
    completed_process = run_vidray_command(
        "ingest", video_directory, tmp_path, "--json", check=True
    )
    report = json.loads(completed_process.stdout)
    assert (report["clips"], report["samples"]) == (CLIP_COUNT, {})
    assert [set(reject) for reject in report["rejected"]] == [{"id", "reason"}]

    summary = json.loads(run_vidray_command("inspect", tmp_path, "--json", check=True).stdout)
    assert (summary["clips"], summary["fingerprint"]) == (CLIP_COUNT, reference_store.fingerprint)
    assert summary["rejects"] == {report["rejected"][0]["reason"].partition(": ")[0]: 1}
    assert Path(summary["contact_sheet"]).is_file()
    assert "broken.mp4" in run_vidray_command("inspect", tmp_path, "--rejects", check=True).stdout


def test_ingest_on_full_disk_leaves_store_unchanged(video_directory, tmp_path):
    run_vidray_command("ingest", video_directory / "00.mp4", tmp_path, check=True)
    expected_content = read_store_content(Store.open(tmp_path))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    completed_process = run_vidray_command(
        "ingest", video_directory / "03.mp4", tmp_path, preexec_fn=limit_file_size
    )
    assert completed_process.returncode == 1
    assert "Cannot write" in completed_process.stderr
    assert "Traceback" not in completed_process.stderr
    assert read_store_content(Store.open(tmp_path)) == expected_content
    run_vidray_command("ingest", video_directory / "03.mp4", tmp_path, check=True)
    assert read_colors(Store.open(tmp_path), "03.mp4") == COLORS[3]


def test_mostly_failed_ingest_exits_non_zero(video_directory, tmp_path):
    (tmp_path / "m.csv").write_text(
        f"video,caption\nx.mp4,x\ny.mp4,y\n{video_directory / '00.mp4'},z\n"
    )
    completed_process = run_vidray_command(
        "ingest", tmp_path / "m.csv", tmp_path / "store", "--json"
    )
    assert completed_process.returncode == 1
    assert "2 of 3 clips were rejected" in completed_process.stderr
    assert (
        json.loads(completed_process.stdout)["clips"]
        == len(Store.open(tmp_path / "store").clips())
        == 1
    )


def test_importing_ingest_loads_neither_torch_nor_ray():
    python_code = (
        "import sys, vidray_pipelines.ingest.pipeline; print({'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", python_code], text=True) == "set()\n"
