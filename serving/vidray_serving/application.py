"""The Ray Serve application. A Serve config specifies `build` as its `import_path`."""

import warnings
from pathlib import Path
from typing import Any

import ray
from ray import serve

from vidray_pipelines.cluster import CORES_PER_CPU_WORKER, paths
from vidray_pipelines.cluster.nodes import list_live_node_groups
from vidray_serving import deployments
from vidray_serving.api_key import read_api_key_digest
from vidray_serving.library import Library
from vidray_serving.settings import ServeSettings

GPU_FRACTIONS = {"Generator": 0.55, "Indexer": 0.2, "Retriever": 0.1}
"""The `num_gpus` per replica. One replica of each fits on a GPU, but two of `Generator` do not."""
SHUTDOWN_TIMEOUT_SECONDS = 120
LIBRARY_HINT = (
    "Set `library` to a shared directory, or serve only a store with `uploads: false` "
    "(--no-uploads)."
)


def build(args: ServeSettings) -> Any:
    """Return the application for `args`, with replica counts and resources derived from the
    cluster.

    A Serve config may override both.
    """
    _validate_directories(args)
    if args.uploads:
        # Resolve the default of `args.library` now, because `VIDRAY_HOME` may differ between nodes.
        args = args.with_overrides(library=str(args.library_directory))
    cluster_resources = ray.cluster_resources()
    core_count, gpu_count = cluster_resources.get("CPU", 1), int(cluster_resources.get("GPU", 0))
    max_node_cores = max(group.cpus for group in list_live_node_groups())
    max_replicas = gpu_count or max(2, int(core_count // CORES_PER_CPU_WORKER))
    # Half of `core_count` stays unreserved, because old and new replicas overlap during an update.
    # `reserved_cpus` is positive even without worker nodes, which excludes a head node with 0 CPUs.
    reserved_cpus = (
        min(CORES_PER_CPU_WORKER, max_node_cores or 1, (core_count or 1) / max_replicas) / 4
    )

    def create_deployment(
        replica_class: type,
        target_requests: int,
        max_requests: int,
        reserved_cpus: float,
        **options: Any,
    ) -> Any:
        autoscaling_config = {
            "min_replicas": 1,
            "max_replicas": max_replicas,
            "target_ongoing_requests": target_requests,
            "metrics_interval_s": 1,
            "look_back_period_s": 4,
            "upscale_delay_s": 4,
            "downscale_delay_s": args.downscale_seconds,
        }
        gpu_fraction = GPU_FRACTIONS.get(replica_class.__name__, 0) if gpu_count else 0
        # Ray deprecates `metrics_interval_s`, but the environment variable that replaces it cannot
        # be set here.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return serve.deployment(
                replica_class,
                autoscaling_config=autoscaling_config,
                max_ongoing_requests=max_requests,
                ray_actor_options={"num_cpus": round(reserved_cpus, 2), "num_gpus": gpu_fraction},
                max_surge_percent=100,
                health_check_period_s=2,
                graceful_shutdown_wait_loop_s=0.5,
                graceful_shutdown_timeout_s=SHUTDOWN_TIMEOUT_SECONDS,
                logging_config={"enable_access_log": False},
                **options,
            )

    thread_count = deployments.INDEXER_THREAD_COUNT
    stage_deployments = [
        create_deployment(
            deployments.Retriever, 16, 2 * deployments.RETRIEVER_BATCH_SIZE, reserved_cpus / 4
        ),
        create_deployment(
            deployments.Generator, 4, 2 * deployments.GENERATOR_BATCH_SIZE, reserved_cpus
        ),
    ]
    if args.uploads:
        stage_deployments.append(
            create_deployment(deployments.Indexer, thread_count, thread_count, reserved_cpus / 2)
        )
    api_deployment = create_deployment(
        deployments.Api,
        128,
        max(256, 4 * args.max_pending),
        0,
        max_queued_requests=256,
        backpressure_config={"retry_after_s": 2},
        max_constructor_retry_count=2,
    )
    return api_deployment.bind(
        args, read_api_key_digest(), *(stage.bind(args) for stage in stage_deployments)
    )


def _validate_directories(settings: ServeSettings) -> None:
    """Check that every node can access the directories in `settings`, as any may run an actor."""
    if library_directory := Library.from_settings(settings).directory:
        paths.require_shared_directory(library_directory, "The library", LIBRARY_HINT)
    if settings.store:
        paths.require_readable_path(settings.store, "The store")
    for error_label, model_location in (
        ("The model", settings.model),
        ("The retriever", settings.retriever),
    ):
        # Each node resolves MLflow URIs, Hub ids and endpoints itself.
        if model_location and (
            (directory := Path(model_location).expanduser()).is_absolute() or directory.is_dir()
        ):
            paths.require_readable_model(directory.absolute(), error_label)
