"""The checks and the cleanup of `start`, with a fake in place of Ray Serve."""

import socket
from types import SimpleNamespace

import pytest

from support.serving import run_local_service
from support.serving_inputs import replace_symlink
from vidray.errors import ModelError, VidrayError
from vidray_serving import ServeSettings, start, stop


class FakeServe:
    """The part of `ray.serve` that `start` uses. `run` raises `run_error`, if that is set."""

    def __init__(self):
        self.state = SimpleNamespace(proxies={}, applications={})
        self.run_error = None

    def status(self):
        return self.state

    def start(self, **options):
        self.state.proxies["head"] = options

    def run(self, application, name):
        self.state.applications[name] = application
        if self.run_error:
            raise self.run_error

    def delete(self, name):
        del self.state.applications[name]

    def shutdown(self):
        self.state.proxies.clear()


@pytest.fixture
def fake_serve(monkeypatch):
    """A fake external cluster. `build` is patched to return the resolved settings."""
    serve = FakeServe()
    monkeypatch.setattr("vidray_serving.application.build", lambda settings: settings)
    monkeypatch.setattr("ray.serve", serve)
    monkeypatch.setattr("vidray_serving.lifecycle.EMBEDDED_ENVIRONMENT", {})
    monkeypatch.setattr("vidray_serving.lifecycle.connect_to_cluster", lambda: None)
    monkeypatch.setattr("vidray_serving.lifecycle.is_embedded_cluster", lambda: False)
    yield serve
    stop()


def test_start_requires_key_for_non_loopback_host(monkeypatch):
    monkeypatch.delenv("VIDRAY_API_KEY", raising=False)
    with pytest.raises(VidrayError, match="Set VIDRAY_API_KEY"):
        start(ServeSettings(), host="0.0.0.0")


def test_start_reports_port_in_use():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listening_socket:
        port = listening_socket.getsockname()[1]
        with pytest.raises(VidrayError, match=f"Cannot listen on 127.0.0.1 at port {port}"):
            start(ServeSettings(), port=port)


def test_start_cleans_up_external_cluster_after_interrupt(fake_serve, sevit_export, tmp_path):
    fake_serve.run_error = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        start(ServeSettings(model=sevit_export, library=str(tmp_path)), port=0)
    assert vars(fake_serve.state) == {"proxies": {}, "applications": {}}


def test_start_accepts_missing_model_only_with_last_good_release(
    fake_serve, sevit_export, tmp_path
):
    replace_symlink(link_path := tmp_path / "current", sevit_export)
    with run_local_service(model=link_path, library=tmp_path / "library"):
        replace_symlink(link_path, tmp_path / "missing")
    settings = ServeSettings(model=str(link_path), library=str(tmp_path / "library"))
    with pytest.raises(ModelError):
        start(settings.with_overrides(library=str(tmp_path / "new")), port=0)
    with pytest.raises(ModelError), run_local_service(model=link_path, library=tmp_path / "new"):
        pass
    start(settings, port=0)
    assert fake_serve.state.applications == {"vidray": settings}
