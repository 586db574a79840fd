import pytest

from support.stores import create_random_clip, make_store, read_store_content
from vidray.errors import StoreError
from vidray.store import Store, lock, writer
from vidray.store.files import StoreFiles
from vidray.store.staging import commit_source, stage_source

CLIPS = {clip_id: create_random_clip(clip_id) for clip_id in ["7", "é"]}


def test_open_writer_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "holiday.mp4").touch()
    for target_path in (tmp_path, tmp_path / "holiday.mp4"):
        with pytest.raises(StoreError, match="new or empty directory"):
            make_store(target_path, CLIPS)
    assert [path.name for path in tmp_path.iterdir()] == ["holiday.mp4"]


def test_open_writer_rejects_second_writer(tmp_path):
    with writer.open_writer(tmp_path), pytest.raises(StoreError, match="Another ingest"):
        make_store(tmp_path, CLIPS)
    make_store(tmp_path, CLIPS)


def test_stale_writer_fails_without_deleting_files(tmp_path):
    make_store(tmp_path, {"a": CLIPS["7"]})
    with writer.open_writer(tmp_path) as stale_writer:
        pass
    expected_content = read_store_content(make_store(tmp_path, {"b": CLIPS["é"]}, source="newer"))
    entry = stage_source(stale_writer, "test", "test", [])
    with pytest.raises(StoreError, match="Another ingest"):
        commit_source(
            stale_writer,
            entry,
            stale_writer.read_members("test"),
            stale_writer.read_outcomes("test"),
        )
    assert read_store_content(Store.open(tmp_path)) == expected_content


def test_lease_check_fails_only_for_another_acquired_lease(tmp_path):
    (tmp_path / "locks").mkdir()
    with lock.acquire_lease(StoreFiles.from_location(tmp_path), "busy") as check_lease:
        (tmp_path / "locks/other").touch()
        check_lease()
        (tmp_path / "locks/other").write_text("another host")
        with pytest.raises(StoreError, match="busy"):
            check_lease()
