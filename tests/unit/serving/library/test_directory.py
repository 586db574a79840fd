"""Opening a library, and deleting its abandoned and expired files."""

import io
import os
import time
from types import SimpleNamespace

import pytest

from vidray.errors import StoreError
from vidray_serving.library import IndexingOutcome, Library, pruning

ACTIVE_KEY, FOREIGN_KEY = "a" * 16, "b" * 16


@pytest.fixture
def upload(tmp_path):
    return Library.open(tmp_path).add_upload(io.BytesIO(b"content"), "a.mp4")


@pytest.mark.parametrize(
    "description_bytes", [None, b"", b'{"form', b"[]", b'{"format": null}', b"\xff"]
)
def test_open_rewrites_corrupt_description_only_in_library(upload, tmp_path, description_bytes):
    def corrupt_description():
        (tmp_path / "library.json").unlink()
        if description_bytes is not None:
            (tmp_path / "library.json").write_bytes(description_bytes)

    corrupt_description()
    assert Library.open(tmp_path).list_uploads() == [upload]
    corrupt_description()
    (tmp_path / "scratch" / "notes").mkdir()
    with pytest.raises(StoreError, match="contains other files"):
        Library.open(tmp_path)


def test_open_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "scratch").mkdir()
    with pytest.raises(StoreError, match="contains other files"):
        Library.open(tmp_path)


def test_open_rejects_newer_format(tmp_path):
    Library.open(tmp_path)
    (tmp_path / "library.json").write_text('{"format": 2}')
    with pytest.raises(StoreError, match="newer vidray"):
        Library.open(tmp_path)


def test_delete_abandoned_uploads_skips_regular_files(tmp_path):
    library, scratch_directory = Library.open(tmp_path), tmp_path / "scratch"
    (scratch_directory / ".DS_Store").touch()
    (scratch_directory / "abandoned").mkdir()
    for path in scratch_directory.iterdir():
        os.utime(path, (0, 0))
    library.delete_abandoned_uploads()
    assert [path.name for path in scratch_directory.iterdir()] == [".DS_Store"]


def test_delete_derived_files_deletes_corrupt_frames(upload):
    upload.write_outcome(ACTIVE_KEY, IndexingOutcome(frames=1))
    upload.get_frames_path(FOREIGN_KEY).write_bytes(b"corrupt")
    upload.delete_derived_files(FOREIGN_KEY, ACTIVE_KEY)
    assert upload.list_keys() == {ACTIVE_KEY}


def test_pruner_keeps_files_while_another_service_renews_lease(upload, tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(pruning, "time", clock)
    for library_key in (ACTIVE_KEY, FOREIGN_KEY):
        upload.write_outcome(library_key, IndexingOutcome(frames=1))
    local_pruner, foreign_pruner = (pruning.LibraryPruner(Library(tmp_path)) for _ in range(2))
    for clock.seconds in (0, 1000, 2000):
        foreign_pruner.prune_expired_keys(FOREIGN_KEY, {FOREIGN_KEY})
        local_pruner.prune_expired_keys(ACTIVE_KEY, {ACTIVE_KEY})
        assert upload.list_keys() == {ACTIVE_KEY, FOREIGN_KEY}
        # The next renewal must get a different modification time.
        time.sleep(0.02)
    clock.seconds = 3000
    local_pruner.prune_expired_keys(ACTIVE_KEY, {ACTIVE_KEY})
    assert (upload.list_keys(), upload.source_file.path.exists()) == ({ACTIVE_KEY}, True)
