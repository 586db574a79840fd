"""Starting and stopping the service, on embedded Ray or on the cluster at `RAY_ADDRESS`."""

import logging
import os
import re
import socket
from pathlib import Path

import httpx

from vidray.errors import VidrayError
from vidray.runtime.limits import validate_integer
from vidray.store import Store
from vidray_pipelines.cluster import connect_to_cluster, is_embedded_cluster
from vidray_serving.api_key import KEY_VARIABLE, is_loopback, read_api_key
from vidray_serving.library import Library
from vidray_serving.releases.last_good import LastGoodStore
from vidray_serving.releases.release import ServedModel
from vidray_serving.settings import ServeSettings

APPLICATION_NAME = "vidray"
EMBEDDED_ENVIRONMENT = {
    # Ray's default niceness would leave no lower priority for `_lower_thread_priority` to set.
    "RAY_worker_niceness": "0",
    # With the default intervals, Serve's controller and metrics use 10% of a core when idle.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}

_has_started_serve = False


def start(settings: ServeSettings, *, host: str = "127.0.0.1", port: int = 8000) -> str:
    """Start the service and return its URL once it responds. `port=0` selects a free port."""
    global _has_started_serve
    validate_integer("port", port, 0, 65535)
    if not is_loopback(host) and not read_api_key():
        raise VidrayError(
            f"{host=} accepts connections from other machines. Set {KEY_VARIABLE} to a long "
            "random key, or omit --host."
        )
    host = "127.0.0.1" if host == "localhost" else host
    port = _find_free_port(host, port)
    for variable_name, value in EMBEDDED_ENVIRONMENT.items():
        os.environ.setdefault(variable_name, value)
    settings = _prepare_settings(settings)
    connect_to_cluster()

    from ray import serve

    from vidray_serving.application import build

    if serve.status().proxies:
        raise VidrayError(
            "Ray Serve already runs on this cluster, with its own address and applications. "
            "Use `serve deploy` with a config such as infra/serve.yaml."
        )
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    application = build(settings)
    _has_started_serve = True
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
        serve.run(application, name=APPLICATION_NAME)
    except RuntimeError as error:
        stop()
        # Serve reports a replica's exception only as the text of its traceback.
        error_messages = re.findall(r"^vidray\S*Error: (.*)", str(error), re.MULTILINE)
        raise VidrayError(error_messages[-1] if error_messages else str(error)) from error
    except BaseException:
        # After KeyboardInterrupt, an external cluster would keep the application running.
        if not is_embedded_cluster():
            stop()
        raise
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def fetch_rollout_error(url: str) -> str | None:
    """Return why the service at `url` serves an earlier version, if it reports a reason."""
    api_key = read_api_key()
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        response = httpx.get(f"{url}/v1/service", headers=headers, timeout=30, trust_env=False)
        return response.raise_for_status().json()["rollout_problem"]
    except httpx.HTTPError:
        return None


def stop() -> None:
    """Stop the service after its pending requests finish. Embedded Ray exits with this process."""
    global _has_started_serve
    from ray import serve

    if APPLICATION_NAME in serve.status().applications:
        serve.delete(APPLICATION_NAME)
    # A remaining proxy would hold its port and make the next `start` fail.
    if _has_started_serve and not serve.status().applications:
        serve.shutdown()
    _has_started_serve = False


def _prepare_settings(settings: ServeSettings) -> ServeSettings:
    """Resolve and validate `settings` before Ray starts, and embed the store's new clips."""
    for field_name in ("model", "retriever"):
        # Symbolic links stay unresolved, because retargeting one rolls out a new version.
        location = getattr(settings, field_name)
        model_directory = Path(location or "").expanduser()
        if location and (model_directory.is_dir() or model_directory.is_symlink()):
            settings = settings.with_overrides(**{field_name: str(model_directory.absolute())})
    store = Store.open(settings.store) if settings.store else None
    last_good_release = LastGoodStore(settings, {}).load_release()
    try:
        model = ServedModel.from_settings(
            settings, last_good_release.model if last_good_release else None
        )
        # Other nodes can read the retriever's source directory, but not this node's snapshot.
        _index_store(model, model.restore_source_paths(model.encoder_name), store)
    except VidrayError:
        # The API will report this error and serve the last good model, so index `store` with it.
        if not last_good_release:
            raise
        _index_store(last_good_release.model, last_good_release.model.encoder_name, store)
    library_directory = (
        str(Library.open(settings.library_directory).directory) if settings.uploads else None
    )
    return settings.with_overrides(
        store=store.location if store else None, library=library_directory
    )


def _index_store(model: ServedModel, encoder_name: str, store: Store | None) -> None:
    if store:
        model.validate_store(store)
        from vidray_pipelines.index.build import ensure_index

        ensure_index(store, encoder_name)


def _find_free_port(host: str, port: int) -> int:
    # Serve's proxy sets SO_REUSEPORT, so it would silently share a port with another proxy.
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=address_family) as probe_socket:
            return probe_socket.getsockname()[1]
    except OSError as error:
        raise VidrayError(
            f"Cannot listen on {host} at port {port}: {error}. Choose another --port or --host."
        ) from error
