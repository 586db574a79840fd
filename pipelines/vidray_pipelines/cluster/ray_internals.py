"""All uses of Ray's private API outside Serve, which require the pinned `RAY_VERSION`.

Most of them bind embedded Ray to loopback. The integration tests check its sockets.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

RAY_VERSION = "2.61.0"
LOOPBACK_ADDRESS = "127.0.0.1"


@contextmanager
def bind_node_to_loopback(should_forward_logs: bool) -> Iterator[None]:
    """Make `ray.init` bind to loopback and start no dashboard process within the block.

    That process starts even with `include_dashboard=False`, and probes cloud metadata addresses.
    The log monitor process starts only if `should_forward_logs` is set.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    # Ray reads `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` on import, and may have been imported already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # The log monitor process only forwards the workers' output to the driver.
    log_patch = nullcontext() if should_forward_logs else patch.object(Node, "start_log_monitor")
    with patch.object(Node, "start_api_server"), log_patch:
        yield


def create_loopback_torch_config() -> Any:
    """Return a `TorchConfig` with file rendezvous: torch's TCP store binds all interfaces."""
    from ray.train.torch import config as torch_config

    class FileBackend(torch_config._TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            import ray

            self.directory = tempfile.TemporaryDirectory(prefix="vidray-rendezvous-")
            has_gpus = worker_group.get_resources_per_worker().get("GPU", 0) > 0
            worker_group.execute(torch_config._set_torch_distributed_env_vars)
            setup_refs = [
                worker_group.execute_single_async(
                    rank,
                    torch_config._setup_torch_process_group,
                    backend="nccl" if has_gpus else "gloo",
                    world_rank=rank,
                    world_size=len(worker_group),
                    init_method=(Path(self.directory.name) / "store").as_uri(),
                    timeout_s=backend_config.timeout_s,
                )
                for rank in range(len(worker_group))
            ]
            ray.get(setup_refs)

    class FileConfig(torch_config.TorchConfig):
        @property
        def backend_cls(self) -> type:
            return FileBackend

    return FileConfig()


@contextmanager
def disable_placement_group_cleaner() -> Iterator[None]:
    """Disable Ray Train's placement group cleaner within the block.

    It requires the dashboard. Without one, it only adds a process and 12 seconds to each run.
    """
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2.api import data_parallel_trainer as trainer

    with patch.object(trainer, "PlacementGroupCleanerCallback", RayTrainCallback):
        yield


def create_torch_trainer_class(sigint_registration_callback: Callable[[], None]) -> Any:
    """Return a `TorchTrainer` subclass that calls `sigint_registration_callback`.

    The call follows Ray Train's registration of its SIGINT handler.
    """
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _register_sigint_handler(self, controller: Any) -> None:
            super()._register_sigint_handler(controller)
            sigint_registration_callback()

    return Trainer


def add_execution_step_callback(dataset: Any, callback: Callable[[], None]) -> None:
    """Call `callback` in each iteration of the scheduling loop that executes `dataset`."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class StepCallback(ExecutionCallback):
        def on_execution_step(self, executor: Any) -> None:
            callback()

    callback_classes = [*dataset.context.custom_execution_callback_classes, StepCallback]
    dataset.context.custom_execution_callback_classes = callback_classes


def bind_replica_to_loopback() -> None:
    """Bind an embedded replica's gRPC server to loopback. Call it in the replica's constructor."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK_ADDRESS:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(
            server, f"{LOOPBACK_ADDRESS}:0"
        )


def list_autoscaler_groups() -> list[tuple[dict[str, int], int]]:
    """Return the resources per node and the maximum node count of each autoscaler group."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [
        (dict(group.resources), group.max_count if group.max_count >= 0 else sys.maxsize)
        for group in (config.node_group_configs if config else ())
    ]


class GpuReservation(NamedTuple):
    """One GPU, or a fraction of it, that a live actor holds."""

    node_id: str
    gpu_index: int
    actor_class: str
    job_id: str


def list_gpu_reservations() -> list[GpuReservation]:
    """Read the reservations from the GCS, since Ray's public state API needs the dashboard."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import ActorTableData

    actor_records = state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    return [
        GpuReservation(actor.address.node_id.hex(), gpu.index, actor.class_name, actor.job_id.hex())
        for actor in map(ActorTableData.FromString, actor_records)
        for resource in actor.resource_mapping
        # In a placement group, the `GPU` resource is named `GPU_group_*`.
        if resource.name == "GPU" or resource.name.startswith("GPU_group_")
        for gpu in resource.resource_ids
    ]


def get_available_gpus_by_node() -> dict[str, float]:
    """Return the unreserved `GPU` quantity by node id. Fractions of different GPUs are summed."""
    from ray._private.state import available_resources_per_node

    resources_by_node = available_resources_per_node()
    return {node_id: resources.get("GPU", 0) for node_id, resources in resources_by_node.items()}
