"""Connecting to the Ray cluster at `RAY_ADDRESS`, or starting an embedded one."""

import json
import logging
import os
import secrets
import signal
import sys
import threading
from typing import Any

from vidray.errors import VidrayError
from vidray.runtime.logs import VERBOSE_VARIABLE, is_verbose

logger = logging.getLogger(__name__)

CORES_PER_CPU_WORKER = 8
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}
# Otherwise an actor with `num_gpus=0` can access every GPU, and uses GPU 0 without reserving it.
GPU_ISOLATION_ENVIRONMENT = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}

_is_embedded_cluster = False


def has_cluster_address() -> bool:
    """Return whether `RAY_ADDRESS` specifies a cluster, as it does under `ray job submit`."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def is_ray_available() -> bool:
    """Return whether Ray can be used without starting an embedded cluster."""
    return has_cluster_address() or ("ray" in sys.modules and sys.modules["ray"].is_initialized())


def is_embedded_cluster() -> bool:
    """Return whether this process started the cluster to which it is connected."""
    return _is_embedded_cluster


def count_local_cores() -> int:
    """Return the number of cores within this process's CPU affinity and container quota."""
    import joblib

    return joblib.cpu_count()


def connect_to_cluster() -> None:
    """Initialize Ray if necessary. An embedded cluster runs until this process exits."""
    global _is_embedded_cluster
    import ray

    from vidray_pipelines.cluster.ray_internals import RAY_VERSION

    if ray.__version__ != RAY_VERSION:
        raise VidrayError(
            f"vidray needs Ray {RAY_VERSION}, but {ray.__version__} is installed. "
            f"Install ray=={RAY_VERSION} on every node."
        )
    if not ray.is_initialized():
        if has_cluster_address():
            _join_cluster(os.environ["RAY_ADDRESS"])
            _is_embedded_cluster = False
        else:
            # Set `_is_embedded_cluster` first: an interrupted `ray.init` can leave Ray running.
            _is_embedded_cluster = True
            _start_embedded_cluster()
        logger.info("Connected to Ray (embedded=%s)", _is_embedded_cluster)
    _configure_ray_output()


def _initialize_ray(**options: Any) -> None:
    """Call `ray.init` with `options`, and restore the SIGTERM handler that it replaces."""
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=is_verbose(), logging_level=logging.ERROR, **options)
    finally:
        if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


def _start_embedded_cluster() -> None:
    from vidray_pipelines.cluster.ray_internals import bind_node_to_loopback

    os.environ.update(LOOPBACK_ENVIRONMENT | GPU_ISOLATION_ENVIRONMENT)
    # This node cannot be preempted, and Ray Train's preemption watcher adds a process to each run.
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    # Setting `RAY_AUTH_TOKEN` prevents Ray from writing a token to ~/.ray.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray counts Apple's integrated GPU as a `GPU`, but the models run only on CUDA.
    gpu_count = 0 if sys.platform == "darwin" else None
    with bind_node_to_loopback(should_forward_logs=is_verbose()):
        _initialize_ray(address="local", num_gpus=gpu_count, include_dashboard=False)


def _join_cluster(address: str) -> None:
    if address.lower().startswith(("http://", "https://")):
        raise VidrayError(
            f"RAY_ADDRESS={address} is Ray's Jobs API, to which only `ray job` connects. To run "
            "on that cluster, use `ray job submit -- vidray ...`. To run on this machine, unset "
            "RAY_ADDRESS; `ray job` also reads the address from RAY_API_SERVER_ADDRESS."
        )
    try:
        _initialize_ray(address=address, runtime_env={"env_vars": _build_worker_environment()})
    except ConnectionError as error:
        raise VidrayError(
            f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {error} "
            "Unset RAY_ADDRESS to run on this machine."
        ) from error


def _build_worker_environment() -> dict[str, str]:
    """Return the workers' environment variables.

    Those in the job's `runtime_env` are omitted, because Ray rejects duplicates.
    """
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_variables = job_config.get("runtime_env", {}).get("env_vars", {})
    worker_variables = GPU_ISOLATION_ENVIRONMENT | ({VERBOSE_VARIABLE: "1"} if is_verbose() else {})
    return {name: value for name, value in worker_variables.items() if name not in job_variables}


def _configure_ray_output() -> None:
    """Disable Ray's progress bars and, unless `is_verbose()`, its logs. Errors are still raised."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.enable_operator_progress_bars = False
    context.raise_original_map_exception = True
    context.print_on_execution_start = False
    for logger_name in ("ray", "ray.data", "ray.train"):
        logging.getLogger(logger_name).setLevel(
            logging.WARNING if is_verbose() else logging.CRITICAL
        )
