import pytest
from pyarrow import fs

from vidray.errors import StoreError
from vidray.storage.atomic_writes import stage_file, write_file_atomically
from vidray.storage.streams import open_atomic_stream


def test_stage_file_keeps_previous_content_after_error(tmp_path):
    write_file_atomically(tmp_path / "file", b"old")
    with pytest.raises(KeyError), stage_file(tmp_path / "file") as partial_path:
        partial_path.write_bytes(b"new")
        raise KeyError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_file_atomically_does_not_create_directory(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_file_atomically(tmp_path / "deleted" / "file", b"content")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_local", [True, False])
def test_atomic_stream_keeps_previous_content_after_error(tmp_path, is_local):
    # A subtree takes the code path of a file system that is neither local nor S3.
    filesystem = fs.LocalFileSystem()
    if not is_local:
        filesystem = fs.SubTreeFileSystem("/", filesystem)
    path = str(tmp_path / "file.gz") if is_local else str(tmp_path / "file.gz").lstrip("/")
    with open_atomic_stream(filesystem, path) as stream:
        stream.write(b"old")
    with pytest.raises(KeyError), open_atomic_stream(filesystem, path) as stream:
        stream.write(b"new")
        raise KeyError
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_atomic_stream_creates_directory_or_raises_store_error(tmp_path):
    with open_atomic_stream(fs.LocalFileSystem(), str(tmp_path / "a" / "b")) as stream:
        stream.write(b"content")
    assert (tmp_path / "a" / "b").read_bytes() == b"content"
    with (
        pytest.raises(StoreError, match=r"^Cannot write .*free space"),
        open_atomic_stream(fs.LocalFileSystem(), str(tmp_path / "a" / "b" / "c")),
    ):
        pass
