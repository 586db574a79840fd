"""The record of the last served release."""

from vidray_serving import ServeSettings
from vidray_serving.releases.last_good import LastGoodStore


def test_last_good_store_uses_cluster_store_if_home_is_unwritable(release, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "file" / "home"))
    last_good_store = LastGoodStore(ServeSettings(store="store", uploads=False), {})
    assert last_good_store.load_release() is None
    last_good_store.save_release(release)
    assert last_good_store.load_release().model == release.model
