"""The uses of Ray's private API."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    "qualified_name",
    [
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_log_monitor",
        "ray.data._internal.execution.execution_callback:ExecutionCallback.on_execution_step",
        "ray.serve._private.http_util:MessageQueue.get_messages_nowait",
        "ray.serve._private.proxy:HTTPProxy.proxy_asgi_receive",
        "ray.serve._private.replica:ASGIReceiveProxy",
        "ray.serve._private.replica:add_port_to_grpc_server",
        "ray.train.torch:TorchTrainer._register_sigint_handler",
        "ray.train.torch.config:_TorchBackend.on_start",
        "ray.train.v2.api.data_parallel_trainer:PlacementGroupCleanerCallback",
    ],
)
def test_patched_name_exists_in_installed_ray(qualified_name):
    """If Ray removed `qualified_name`, assigning or overriding it would silently do nothing."""
    assert resolve_name(qualified_name) is not None


def test_private_api_is_used_only_in_internals_modules():
    file_names = {
        path.name
        for source_root in ("platform", "pipelines", "serving", "jobs")
        for path in (REPOSITORY_ROOT / source_root).rglob("*.py")
        if re.search(r"\bray(\.\w+)*\._[a-z]|_TorchBackend", path.read_text())
    }
    assert file_names == {"ray_internals.py", "serve_internals.py"}
