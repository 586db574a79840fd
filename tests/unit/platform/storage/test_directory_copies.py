from functools import partial

import pytest

from vidray.storage.directory_copies import (
    ChecksumMismatchError,
    copy_verified_directory,
    is_directory_intact,
)

FILES = {"config.json": b"{}", "generator/weights": b"123"}


def write_files(file_contents, directory):
    for relative_path, content in file_contents.items():
        (directory / relative_path).parent.mkdir(exist_ok=True)
        (directory / relative_path).write_bytes(content)


def test_copy_verified_directory_replaces_corrupt_and_unexpected_files(tmp_path):
    directory = tmp_path / "models" / "copy"
    checksums = copy_verified_directory(partial(write_files, FILES), directory)
    assert checksums.keys() == FILES.keys()
    assert is_directory_intact(directory, checksums)
    for changed_files in ({"generator/weights": b"124"}, {"unexpected": b""}):
        write_files(changed_files, directory)
        assert not is_directory_intact(directory, checksums)
        copy_verified_directory(partial(write_files, FILES), directory, checksums)
        assert is_directory_intact(directory, checksums)
    assert list(directory.parent.iterdir()) == [directory]


@pytest.mark.parametrize(
    "file_contents", [{"config.json": b"{}"}, FILES | {"generator/weights": b"12"}]
)
def test_copy_verified_directory_keeps_target_on_checksum_mismatch(tmp_path, file_contents):
    directory = tmp_path / "copy"
    checksums = copy_verified_directory(partial(write_files, FILES), directory)
    with pytest.raises(ChecksumMismatchError) as error_info:
        copy_verified_directory(partial(write_files, file_contents), directory, checksums)
    assert error_info.value.relative_path == "generator/weights"
    assert is_directory_intact(directory, checksums)
    assert list(tmp_path.iterdir()) == [directory]
