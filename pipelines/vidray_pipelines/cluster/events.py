"""A channel from workers to the driver, the only process that shows progress and uses MLflow."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from ray.exceptions import RayError
from ray.util.queue import Queue

from vidray_pipelines.cluster.executor import Callback
from vidray_pipelines.cluster.nodes import create_node_affinity


@contextmanager
def open_event_channel(event_handler: Callback[Any]) -> Iterator[Callback[Any]]:
    """Yield a picklable function that sends an event to `event_handler` in this process."""
    # The queue actor is on the driver's node, so that it survives the loss of any other node.
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": create_node_affinity()})

    def dispatch_events() -> None:
        while (event := queue.get()) is not None:
            event_handler(event)

    with ThreadPoolExecutor(1) as thread_pool:
        dispatcher_future = thread_pool.submit(dispatch_events)
        try:
            yield queue.put
        finally:
            # Drain the queue after a failure too: the last events help to diagnose it.
            with suppress(RayError):
                queue.put(None)
                dispatcher_future.result()
                queue.shutdown(force=True)
