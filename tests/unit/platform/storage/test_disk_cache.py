import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vidray.errors import VidrayError
from vidray.storage.disk_cache import DiskCache


@pytest.fixture
def disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path))
    return DiskCache()


def test_cache_evicts_least_recently_used_entries_above_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path))
    monkeypatch.setenv("VIDRAY_CACHE_GB", "1e-5")
    disk_cache = DiskCache()
    disk_cache.write_entry("recently used", b"f" * 1000)
    for index in range(40):
        disk_cache.write_entry(str(index), bytes(1000))
        os.utime(disk_cache.directory / str(index), (index, index))
        assert disk_cache.read_entry("recently used") == b"f" * 1000
        assert sum(path.stat().st_size for path in disk_cache.directory.iterdir()) <= 10_000
    assert disk_cache.read_entry("0") is None
    assert disk_cache.read_entry("39") == bytes(1000)
    disk_cache.write_entry("too large", bytes(20_000))
    assert disk_cache.read_entry("too large") is None
    assert disk_cache.read_entry("recently used")


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(value=st.binary(), is_truncated=st.booleans(), hypothesis_data=st.data())
def test_cache_deletes_and_rewrites_corrupt_entry(disk_cache, value, is_truncated, hypothesis_data):
    disk_cache.delete_entry("key")
    disk_cache.write_entry("key", value)
    path = disk_cache.directory / "key"
    content = bytearray(path.read_bytes())
    index = hypothesis_data.draw(st.integers(0, len(content) - 1))
    content[index] ^= 1
    path.write_bytes(content[:index] if is_truncated else content)
    assert disk_cache.read_entry("key") is None
    assert not path.exists()
    disk_cache.write_entry("key", value)
    assert disk_cache.read_entry("key") == value


def test_cache_misses_entry_stored_under_another_key(disk_cache):
    disk_cache.write_entry("first", b"value")
    (disk_cache.directory / "first").rename(disk_cache.directory / "second")
    assert disk_cache.read_entry("second") is None


def test_cache_with_zero_limit_neither_reads_nor_writes(disk_cache, monkeypatch):
    disk_cache.write_entry("existing", b"value")
    monkeypatch.setenv("VIDRAY_CACHE_GB", "0")
    disabled_cache = DiskCache()
    disabled_cache.write_entry("new", b"")
    assert disabled_cache.read_entry("existing") is None
    assert [path.name for path in disk_cache.directory.iterdir()] == ["existing"]


@pytest.mark.parametrize("limit_gb", ["-1", "nan", "inf", "1e300", "ten"])
def test_cache_rejects_invalid_limit(monkeypatch, limit_gb):
    monkeypatch.setenv("VIDRAY_CACHE_GB", limit_gb)
    with pytest.raises(VidrayError, match=f"VIDRAY_CACHE_GB must be .* not '{limit_gb}'"):
        DiskCache()
