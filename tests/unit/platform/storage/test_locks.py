from vidray.storage.locks import acquire_file_lock


def test_file_lock_is_exclusive_until_released(tmp_path):
    path = tmp_path / "lock"
    with acquire_file_lock(path), acquire_file_lock(path, blocking=False) as is_acquired:
        assert not is_acquired
    with acquire_file_lock(path, blocking=False) as is_acquired:
        assert is_acquired
