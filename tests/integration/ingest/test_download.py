import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import pytest

from support.web import create_response, run_web_server
from vidray_pipelines.ingest import download
from vidray_pipelines.ingest.download import Downloader, DownloadError
from vidray_pipelines.ingest.hosts import HostLimiter
from vidray_pipelines.ingest.options import DownloadPolicy


@pytest.fixture
def web_server():
    with run_web_server() as running_server:
        yield running_server


@pytest.fixture
def download_bytes(tmp_path):
    def download_url(url, **options):
        policy = DownloadPolicy(**{"allow_private": True, "backoff_seconds": 0.01} | options)
        with closing(Downloader(policy, HostLimiter(policy), threading.Event())) as downloader:
            downloader.download_file(url, tmp_path / "file")
        return (tmp_path / "file").read_bytes()

    return download_url


def test_downloader_follows_redirects_and_quotes_paths(web_server, download_bytes):
    web_server.routes = {
        "/a%20%C3%A9?x=1": [create_response(status=302, location="b")],
        "/b": [create_response(b"video")],
    }
    assert download_bytes(web_server.get_url("/a é?x=1")) == b"video"


def test_downloader_retries_transient_errors(web_server, download_bytes):
    web_server.routes["/a"] = [
        create_response(status=503),
        create_response(b"cut short", content_length=99),
        create_response(b"all"),
    ]
    assert download_bytes(web_server.get_url("/a")) == b"all"


@pytest.mark.parametrize(("status_code", "request_count"), [(404, 1), (403, 1), (500, 3), (429, 3)])
def test_downloader_limits_retries(web_server, download_bytes, status_code, request_count):
    web_server.routes["/a"] = [create_response(status=status_code)]
    with pytest.raises(DownloadError, match=f"^HTTP {status_code}: "):
        download_bytes(web_server.get_url("/a"), retries=2)
    assert len(web_server.request_times["/a"]) == request_count


@pytest.mark.parametrize("is_http_date", [False, True])
def test_downloader_waits_for_retry_after(web_server, download_bytes, is_http_date):
    retry_after = formatdate(time.time() + 2.5, usegmt=True) if is_http_date else 1
    web_server.routes["/a"] = [
        create_response(status=429, retry_after=retry_after),
        create_response(b"ok"),
    ]
    assert download_bytes(web_server.get_url("/a")) == b"ok"
    assert web_server.request_times["/a"][1] - web_server.request_times["/a"][0] >= 1


def test_downloader_fails_on_excessive_retry_after(web_server, download_bytes):
    web_server.routes["/a"] = [create_response(status=503, retry_after=86_400)]
    with pytest.raises(DownloadError, match="Retry-After of 86400 s"):
        download_bytes(web_server.get_url("/a"))
    assert len(web_server.request_times["/a"]) == 1


@pytest.mark.parametrize("headers", [{}, {"content_length": None}])
def test_downloader_limits_size_with_or_without_content_length(web_server, download_bytes, headers):
    web_server.routes["/a"] = [create_response(bytes(1001), **headers)]
    assert len(download_bytes(web_server.get_url("/a"), max_bytes=1001)) == 1001
    with pytest.raises(DownloadError, match="too large"):
        download_bytes(web_server.get_url("/a"), max_bytes=1000)


def test_downloader_times_out_on_unresponsive_and_slow_servers(web_server, download_bytes):
    def send_slow_response(request):
        create_response(content_length=1000)(request)
        for _ in range(1000):
            request.wfile.write(b"x")
            time.sleep(0.02)

    web_server.routes = {
        "/silent": [create_response(delay_seconds=1)],
        "/trickle": [send_slow_response],
    }
    with pytest.raises(DownloadError, match="timed out"):
        download_bytes(web_server.get_url("/silent"), timeout_seconds=0.1, retries=0)
    with pytest.raises(DownloadError, match="too slow"):
        download_bytes(web_server.get_url("/trickle"), deadline_seconds=0.2)


def test_downloader_rejects_non_http_redirects_and_redirect_loops(
    web_server, download_bytes, tmp_path
):
    (tmp_path / "private.txt").write_text("private")
    web_server.routes = {
        "/file": [create_response(status=302, location=(tmp_path / "private.txt").as_uri())],
        "/ftp": [
            create_response(status=301, location=web_server.get_url("/").replace("http", "ftp"))
        ],
        "/loop": [create_response(status=307, location="/loop")],
    }
    for path in ("/file", "/ftp"):
        with pytest.raises(DownloadError, match=r"not an http\(s\) URL"):
            download_bytes(web_server.get_url(path))
    with pytest.raises(DownloadError, match="too many redirects"):
        download_bytes(web_server.get_url("/loop"))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_downloader_rejects_every_loopback_notation(web_server, download_bytes, host):
    with pytest.raises(DownloadError, match="private address"):
        download_bytes(web_server.get_url("/a", host), allow_private=False)
    assert web_server.connection_count == 0


def test_downloader_validates_address_after_redirect(web_server, download_bytes, monkeypatch):
    is_public_results = iter([True, False])
    monkeypatch.setattr(download, "is_public_address", lambda address: next(is_public_results))
    with run_web_server() as private_server:
        web_server.routes["/a"] = [
            create_response(status=302, location=private_server.get_url("/b"))
        ]
        with pytest.raises(DownloadError, match="private address"):
            download_bytes(web_server.get_url("/a"), allow_private=False)
        assert (web_server.connection_count, private_server.connection_count) == (1, 0)


def test_downloader_connects_to_validated_address(web_server, download_bytes, monkeypatch):
    getaddrinfo, resolved_hosts = download.socket.getaddrinfo, []

    def record_lookup(host, *arguments, **keyword_arguments):
        resolved_hosts.append(host)
        return getaddrinfo("127.0.0.1", *arguments, **keyword_arguments)

    monkeypatch.setattr(download.socket, "getaddrinfo", record_lookup)
    monkeypatch.setattr(download, "is_public_address", lambda address: True)
    web_server.routes["/a"] = [create_response(b"ok")]
    assert download_bytes(web_server.get_url("/a", "localhost"), allow_private=False) == b"ok"
    assert resolved_hosts == ["localhost", "127.0.0.1"]


def test_downloader_limits_concurrent_requests_per_host(web_server, tmp_path):
    web_server.routes["/a"] = [create_response(b"ok", delay_seconds=0.2)]
    policy = DownloadPolicy(allow_private=True, per_host=3)
    downloader = Downloader(policy, HostLimiter(policy), threading.Event())
    with closing(downloader), ThreadPoolExecutor(9) as pool:
        list(
            pool.map(
                lambda index: downloader.download_file(
                    web_server.get_url("/a"), tmp_path / str(index)
                ),
                range(9),
            )
        )
    assert web_server.max_active_count == 3
