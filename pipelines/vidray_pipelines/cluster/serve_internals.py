"""All uses of Ray's private API for Serve, which require the pinned `RAY_VERSION`.

Serve's proxies and replicas read each request body into an unbounded queue. With backpressure in
both, TCP flow control limits the sender. The serving integration test checks this.
"""

import asyncio
from typing import Any

PROXY_BUFFER_BYTES = 4 * 2**20
PROXY_TIMEOUT_SECONDS = 10


def enable_replica_backpressure() -> None:
    """Make the calling replica fetch more of a request body only once its queue is drained."""
    from ray.serve._private import http_util, replica

    class BackpressureReceiveProxy(http_util.ASGIReceiveProxy):
        def __init__(self, scope: Any, metadata: Any, fetch_messages: Any) -> None:
            unread_messages: asyncio.Queue[Any] = asyncio.Queue()

            async def fetch_messages_after_drain(metadata: Any) -> bytes:
                await unread_messages.join()
                return await fetch_messages(metadata)

            super().__init__(scope, metadata, fetch_messages_after_drain)
            self._queue = unread_messages

        async def __call__(self) -> Any:
            message = await super().__call__()
            # A disconnect is the last message, and is repeated without being queued again.
            if not message["type"].endswith(".disconnect"):
                self.queue.task_done()
            return message

    replica.ASGIReceiveProxy = BackpressureReceiveProxy


async def enable_proxy_backpressure(application_name: str) -> None:
    """Limit each running proxy to `PROXY_BUFFER_BYTES` per request body of `application_name`.

    Serve's own hook is an environment variable of the nodes, which an application cannot set.
    """
    from ray.serve.context import _get_global_client

    # `install_backpressure` is nested so that it is pickled by value: a proxy lacks the
    # application's runtime environment.
    def install_backpressure(actor: Any) -> None:
        from ray.serve.context import _get_serve_request_context

        proxy = actor.http_proxy
        application_names = vars(proxy).setdefault("vidray_applications", set())
        application_names.add(application_name)
        relay_messages = type(proxy).proxy_asgi_receive

        async def relay_messages_with_backpressure(receive: Any, queue: Any) -> Any:
            if _get_serve_request_context().app_name not in application_names:
                return await relay_messages(proxy, receive, queue)
            buffered_bytes, capacity_event = 0, asyncio.Event()
            get_messages = queue.get_messages_nowait
            capacity_event.set()

            def drain_messages() -> Any:
                nonlocal buffered_bytes
                buffered_bytes = 0
                capacity_event.set()
                return get_messages()

            async def receive_message_with_backpressure() -> Any:
                nonlocal buffered_bytes
                await capacity_event.wait()
                message = await receive()
                buffered_bytes += len(message.get("body", b""))
                # Keep receiving after the end of the body, in order to detect a disconnect.
                if buffered_bytes >= PROXY_BUFFER_BYTES and message.get("more_body"):
                    capacity_event.clear()
                return message

            queue.get_messages_nowait = drain_messages
            try:
                return await relay_messages(proxy, receive_message_with_backpressure, queue)
            finally:
                # The reference cycle would retain unread messages until garbage collection.
                del queue.get_messages_nowait

        proxy.proxy_asgi_receive = relay_messages_with_backpressure

    client: Any = await asyncio.to_thread(_get_global_client)
    async with asyncio.timeout(PROXY_TIMEOUT_SECONDS):
        proxies = await client._controller.get_proxies.remote()
        await asyncio.gather(
            *(proxy.__ray_call__.remote(install_backpressure) for proxy in proxies.values())
        )
