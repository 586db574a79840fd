"""Downloading untrusted URLs from a manifest."""

import ipaddress
import socket
import threading
import time
from email.utils import parsedate_to_datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import httpcore
import httpx

import vidray
from vidray.errors import DecodeError
from vidray.storage.retries import retry_call
from vidray_pipelines.ingest.hosts import Limiter, acquire_host_permit
from vidray_pipelines.ingest.options import DownloadPolicy

MAX_REDIRECTS = 10
REDIRECT_STATUSES = {301, 302, 303, 307, 308}
RETRIED_STATUSES = {408, 425, 429, 500, 502, 503, 504}
HEADERS = {"User-Agent": f"vidray/{vidray.__version__}", "Accept-Encoding": "identity"}
# IPv6 networks whose addresses embed an IPv4 address in their last four bytes.
IPV4_EMBEDDING_NETWORKS = [ipaddress.ip_network(prefix) for prefix in ("::/96", "64:ff9b::/96")]

_get_ssl_context = cache(httpx.create_ssl_context)


class DownloadError(DecodeError):
    """A URL cannot be downloaded."""


class _TransientDownloadError(DownloadError):
    """A download failure that a retry may resolve."""


def is_public_address(address: str) -> bool:
    """Return whether the IP `address`, or the IPv4 address embedded in it, is public."""
    ip_address = ipaddress.ip_address(address)
    if isinstance(ip_address, ipaddress.IPv6Address):
        if any(ip_address in network for network in IPV4_EMBEDDING_NETWORKS):
            return is_public_address(str(ipaddress.IPv4Address(ip_address.packed[-4:])))
        if ip_address.is_site_local:
            return False
        ip_address = ip_address.ipv4_mapped or ip_address.sixtofour or ip_address
    return ip_address.is_global and not ip_address.is_multicast


class PublicOnlyBackend(httpcore.SyncBackend):
    """Resolves a host name once, and connects only to addresses that pass `is_public_address`."""

    def connect_tcp(self, host: str, port: int, *args: Any, **kwargs: Any) -> Any:
        try:
            address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise httpcore.ConnectError(error) from error
        addresses = [str(address[0]) for *_, address in address_infos]
        last_error: Exception = DownloadError(
            f"private address: {host} is at {addresses[0]}; pass --allow-private to download it"
        )
        for address in filter(is_public_address, addresses):
            try:
                return super().connect_tcp(address, port, *args, **kwargs)
            except (httpcore.ConnectError, httpcore.ConnectTimeout) as error:
                last_error = error
        raise last_error


class Downloader:
    """A thread-safe HTTP client. Setting `stop_event` interrupts its downloads."""

    def __init__(
        self, policy: DownloadPolicy, limiter: Limiter, stop_event: threading.Event
    ) -> None:
        self._policy = policy
        self._limiter = limiter
        self._stop_event = stop_event
        # Use httpcore, because httpx's transport does not accept a `network_backend`.
        self._connection_pool = httpcore.ConnectionPool(
            ssl_context=_get_ssl_context(),
            max_connections=None,
            max_keepalive_connections=32,
            keepalive_expiry=5,
            network_backend=None if policy.allow_private else PublicOnlyBackend(),
        )

    def close(self) -> None:
        self._connection_pool.close()

    def download_file(self, url: str, target_path: Path) -> None:
        """Write the body of `url` to `target_path`, or raise `DownloadError`."""
        delays_seconds = [self._policy.backoff_seconds * 2**i for i in range(self._policy.retries)]
        download_operation = partial(self._follow_redirects, url, target_path)
        retry_call(
            download_operation, _TransientDownloadError, delays_seconds, sleep=self._wait_for_retry
        )

    def _wait_for_retry(self, delay_seconds: float) -> None:
        if self._stop_event.wait(delay_seconds):
            raise InterruptedError

    def _follow_redirects(self, url: str, target_path: Path) -> None:
        try:
            current_url = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                if current_url.scheme not in ("http", "https") or not current_url.host:
                    raise DownloadError(f"not an http(s) URL: {current_url}")
                with acquire_host_permit(self._limiter, current_url.host, self._stop_event):
                    redirect_url = self._send_request(current_url, target_path)
                if redirect_url is None:
                    return
                current_url = current_url.join(redirect_url)
        except httpcore.TimeoutException as error:
            raise _TransientDownloadError(f"download timed out: {url}") from error
        except (httpcore.NetworkError, httpcore.RemoteProtocolError) as error:
            raise _TransientDownloadError(f"download failed: {error}") from error
        except (httpx.InvalidURL, httpcore.LocalProtocolError, ValueError, OverflowError) as error:
            raise DownloadError(f"invalid URL: {error}") from error
        raise DownloadError(f"too many redirects: {url}")

    def _send_request(self, url: httpx.URL, target_path: Path) -> str | None:
        """Write the response body to `target_path`, or return a redirect's `Location` header."""
        if (url.port or 0) > 65_535:
            raise ValueError(f"port {url.port}")
        deadline = time.monotonic() + self._policy.deadline_seconds
        timeouts = httpx.Timeout(self._policy.timeout_seconds).as_dict()
        request_url = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        request_headers = [(b"Host", url.netloc), *httpx.Headers(HEADERS).raw]
        with self._connection_pool.stream(
            "GET", request_url, headers=request_headers, extensions={"timeout": timeouts}
        ) as response:
            response_headers = httpx.Headers(response.headers)
            if response.status in REDIRECT_STATUSES and "location" in response_headers:
                return response_headers["location"]
            if response.status != 200:
                retry_after = response_headers.get("retry-after", "")
                raise self._create_status_error(url, response.status, retry_after)
            self._check_download_size(int(response_headers.get("content-length", 0)))
            with target_path.open("wb") as file:
                for chunk in response.iter_stream():
                    self._check_download_size(file.tell() + len(chunk))
                    if self._stop_event.is_set():
                        raise InterruptedError
                    if time.monotonic() > deadline:
                        raise DownloadError(f"download timed out: {url} is too slow")
                    file.write(chunk)
        return None

    def _create_status_error(
        self, url: httpx.URL, status_code: int, retry_after: str
    ) -> DownloadError:
        error_message = f"HTTP {status_code}: {url}"
        if status_code not in RETRIED_STATUSES:
            return DownloadError(error_message)
        delay_seconds = _parse_retry_after(retry_after)
        if delay_seconds > self._policy.max_retry_after_seconds:
            return DownloadError(f"{error_message} has a Retry-After of {delay_seconds:.0f} s")
        if delay_seconds > 0:
            self._limiter.pause_host(url.host, delay_seconds)
        return _TransientDownloadError(error_message)

    def _check_download_size(self, byte_count: int) -> None:
        if byte_count > self._policy.max_bytes:
            raise DownloadError(f"download too large: over {self._policy.max_bytes} bytes")


def _parse_retry_after(header_value: str) -> float:
    if header_value.isdecimal():
        return float(header_value)
    try:
        return parsedate_to_datetime(header_value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
