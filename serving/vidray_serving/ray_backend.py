"""The service's `Backend` on Ray: Serve deployments, index actors and a key-value actor."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from vidray.retrieval.live_index import LiveFrameIndex
from vidray.storage.retries import retry_call_async
from vidray_pipelines.index.pool import NAMESPACE, SharedIndexPool
from vidray_serving.errors import UnavailableError
from vidray_serving.library import UploadedVectors
from vidray_serving.releases.release import Release
from vidray_serving.service.backend import Backend

REPLICA_ERRORS = (RayActorError, RayServeException)
RETRY_DELAYS_SECONDS = (0.1, 1.0, 2.0)
POOL_IDLE_SECONDS = 90
"""The idle timeout of a `SharedIndexPool`. It exceeds `refresh_seconds`, so only a superseded
release's pool exits."""
KEY_VALUE_ACTOR = {"name": "key-value-store", "namespace": NAMESPACE}
KEY_VALUE_TIMEOUT_SECONDS = 10


def create_backend(
    retriever_handle: Any, generator_handle: Any, indexer_handle: Any = None
) -> Backend:
    """Return a `Backend` on `retriever_handle`, `generator_handle` and `indexer_handle`.

    Call this function only in an `Api` replica.
    """
    api_handle = serve.get_deployment_handle(serve.get_replica_context().deployment)
    indexer_stage = None if indexer_handle is None else DeployedStage(indexer_handle)
    stages = (
        DeployedStage(retriever_handle),
        DeployedStage(generator_handle),
        DeployedStage(api_handle),
    )
    return Backend(indexer_stage, *stages, open_pool, count_replicas, ClusterKeyValueStore())


@lru_cache(4)
def open_pool(release: Release) -> LiveFrameIndex:
    """Return the index actors of `release`, and start those that are not running."""
    uploaded_vectors = UploadedVectors(release.library, release.library_key)
    index_name, stored_vectors = release.index_name, release.stored_vectors
    return SharedIndexPool(
        index_name, stored_vectors, uploaded_vectors, release.shard_count, POOL_IDLE_SECONDS
    )


async def count_replicas() -> dict[str, int]:
    """Return the number of running replicas by deployment name. Call this only in a replica."""
    serve_status = await asyncio.to_thread(serve.status)
    deployments = serve_status.applications[serve.get_replica_context().app_name].deployments
    return {name: state.replica_states.get("RUNNING", 0) for name, state in deployments.items()}


class ClusterKeyValueStore:
    """A `KeyValueStore` in a detached actor, which the first write starts asynchronously."""

    def get(self, key: str) -> bytes | None:
        # `get_actor` raises ValueError until the first `__setitem__` call.
        with suppress(ValueError, RayError):
            value_ref = ray.get_actor(**KEY_VALUE_ACTOR).get_value.remote(key)
            return ray.get(value_ref, timeout=KEY_VALUE_TIMEOUT_SECONDS)
        return None

    def __setitem__(self, key: str, value: bytes) -> None:
        # `KeyValueActor` is pickled by value (it is nested), so its process never imports vidray.
        # It runs on the head node, so that it outlives any worker node.
        @ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
        class KeyValueActor:
            def __init__(self) -> None:
                self._values: dict[str, bytes] = {}

            def get_value(self, key: str) -> bytes | None:
                return self._values.get(key)

            def set_value(self, key: str, value: bytes) -> None:
                self._values[key] = value

        actor_class: Any = KeyValueActor
        actor_options = KEY_VALUE_ACTOR | {"get_if_exists": True, "lifetime": "detached"}
        actor_class.options(**actor_options).remote().set_value.remote(key, value)


class DeployedStage:
    """A `Stage` on `handle`, whose methods are idempotent, so `REPLICA_ERRORS` are retried."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def call_replica(self, method_name: str, *arguments: Any) -> Any:
        return await self._retry_call(lambda: getattr(self._handle, method_name).remote(*arguments))

    async def call_all_replicas(self, method_name: str, *arguments: Any) -> list[Any]:
        return await self._retry_call(
            lambda: self._handle.broadcast(method_name, *arguments).results_async()
        )

    async def _retry_call(self, operation: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await retry_call_async(operation, REPLICA_ERRORS, RETRY_DELAYS_SECONDS)
        except REPLICA_ERRORS as error:
            stage_name = self._handle.deployment_name.lower()
            raise UnavailableError(f"The {stage_name} is restarting. Try again soon.") from error
        except RayTaskError as error:
            # `RayTaskError` has the class of its cause, but lacks attributes such as `errno`.
            raise error.cause from error
