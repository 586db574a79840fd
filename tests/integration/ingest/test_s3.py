"""Source and store on a real S3 server: SeaweedFS, on loopback."""

import os
import random
import subprocess
import sys
import time

import pytest
from pyarrow import fs

from support import s3
from support.ingestion import (
    embed_missing_shards,
    read_clip_colors,
    read_vectors,
    use_in_process_decoder,
    write_videos,
)
from support.stores import read_colors, read_store_content, write_color_video
from vidray.errors import StoreError
from vidray.store import Store, lock
from vidray.store.compaction import compact_store
from vidray.store.files import StoreFiles
from vidray.store.removal import remove_from_store
from vidray_pipelines.ingest import ingest, verify_store

# Set `AWS_EC2_METADATA_DISABLED` at collection, so the shared Ray cluster's workers inherit it.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="module")
def build_uri(tmp_path_factory):
    with s3.run_s3_server(tmp_path_factory.mktemp("s3")) as uri_builder:
        yield uri_builder


def upload_directory(directory, store_uri):
    files = StoreFiles.from_location(store_uri)
    fs.copy_files(str(directory), files.root, destination_filesystem=files.filesystem)


def test_ingest_reads_source_and_writes_store_in_bucket(build_uri, cluster, tmp_path):
    video_directory = tmp_path / "data"
    write_color_video(video_directory / "a b%20.mp4", "rg")
    write_color_video(video_directory / "é.mp4", "bgr")
    (video_directory / "m.csv").write_text("video,caption\na b%20.mp4,x\né.mp4,y\ngone.mp4,z\n")
    upload_directory(video_directory, build_uri("data"))
    report = ingest(build_uri("data/m.csv"), build_uri("store"))
    assert (report.clips, [reject.id for reject in report.rejected]) == (2, ["gone.mp4"])
    ingest(video_directory / "m.csv", tmp_path / "local")
    assert read_store_content(Store.open(build_uri("store"))) == read_store_content(
        Store.open(tmp_path / "local")
    )

    write_color_video(tmp_path / "changed" / "é.mp4", "r")
    upload_directory(tmp_path / "changed", build_uri("data"))
    assert ingest(build_uri("data/m.csv"), build_uri("store")).processed == 1
    assert read_colors(Store.open(build_uri("store")), "é.mp4") == "r"
    files = StoreFiles.from_location(build_uri("store"))
    for file_name in files.list_files(""):
        assert file_name.startswith(("shards/", "catalog/", "store.json"))
        assert s3.SECRET.encode() not in files.open(file_name).read()


def test_failed_upload_creates_no_object(build_uri):
    files = StoreFiles.from_location(build_uri("upload"))
    with pytest.raises(KeyError), files.open_output_stream("a") as stream:
        stream.write(b"half")
        raise KeyError
    assert files.list_files("") == {}


def test_failed_multipart_write_leaves_old_object(build_uri):
    files = StoreFiles.from_location(build_uri("direct"))
    content = random.Random(0).randbytes(25 * 2**20)
    with files.open_output_stream("a") as stream:
        stream.write(content)
    assert files.read_buffer("a") == content
    with pytest.raises(KeyError), files.open_output_stream("a") as stream:
        stream.write(content[:-1])
        raise KeyError
    assert files.read_buffer("a") == content


def test_bucket_store_supports_repair_removal_and_compaction(build_uri, tmp_path, monkeypatch):
    use_in_process_decoder(monkeypatch)
    store_uri, files = build_uri("maintained"), StoreFiles.from_location(build_uri("maintained"))
    ingest(write_videos(tmp_path), store_uri)
    embed_missing_shards(Store.open(store_uri))
    expected_vectors = read_vectors(Store.open(store_uri))
    files.delete_file(f"shards/{Store.open(store_uri).shards()[0]}.arrow")
    assert verify_store(store_uri).corrupt
    assert verify_store(store_uri, repair=True).corrupt == []

    removed_frame = Store.open(store_uri).frames("b.mp4", "fps").jpegs[0]
    remove_from_store(store_uri, clip=["b.mp4", "c.mp4"])
    compact_store(store_uri)
    assert read_clip_colors(store_uri) == {"a.mp4": "rg"}
    assert read_vectors(Store.open(store_uri)) == {"a.mp4": expected_vectors["a.mp4"]}
    assert not any(
        removed_frame in files.read_buffer(file_name).to_pybytes()
        for file_name in files.list_files("")
    )


def test_mutable_file_is_read_completely_after_concurrent_replacement(build_uri, monkeypatch):
    files, file_versions = (
        StoreFiles.from_location(build_uri("changing")),
        [b"a longer text", b"short"],
    )
    original_open = StoreFiles.open

    def write_next_version():
        with files.open_output_stream("a") as stream:
            stream.write(file_versions.pop())

    def open_and_replace_file(self, file_name):
        file = original_open(self, file_name)
        if file_versions:
            write_next_version()
        return file

    write_next_version()
    monkeypatch.setattr(StoreFiles, "open", open_and_replace_file)
    assert files.read_mutable_file("a") == b"a longer text"


def test_store_errors_redact_credentials(build_uri):
    with pytest.raises(StoreError, match="no store") as error_info:
        Store.open(build_uri("nothing"))
    assert s3.SECRET not in str(error_info.value)


def test_second_writer_is_rejected_until_lease_expires(build_uri, monkeypatch):
    files = StoreFiles.from_location(build_uri("leased"))
    with lock.acquire_write_lock(files) as check_lock:
        with pytest.raises(StoreError, match="Another ingest"), lock.acquire_write_lock(files):
            pass
        check_lock()
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
        time.sleep(2)
        with lock.acquire_write_lock(files), pytest.raises(StoreError, match="Another ingest"):
            check_lock()


def test_lease_of_dead_local_process_is_acquired_immediately(build_uri):
    files = StoreFiles.from_location(build_uri("orphaned"))
    python_code = (
        "import os, sys; from vidray.store import files, lock\n"
        "with lock.acquire_write_lock(files.StoreFiles.from_location(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", python_code, build_uri("orphaned")], check=True)
    assert len(files.list_files("locks")) == 1
    with lock.acquire_write_lock(files) as check_lock:
        check_lock()
