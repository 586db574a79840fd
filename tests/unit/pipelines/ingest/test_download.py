import threading
from contextlib import closing

import pytest

from vidray_pipelines.ingest.download import Downloader, DownloadError, is_public_address
from vidray_pipelines.ingest.hosts import HostLimiter
from vidray_pipelines.ingest.options import DownloadPolicy


@pytest.mark.parametrize("address", ["::1", "::7f00:1", "64:ff9b::7f00:1", "2002:7f00:1::"])
def test_is_public_address_rejects_loopback_embedded_in_ipv6(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:99999/", "http://a\0b/"])
def test_downloader_rejects_malformed_url(tmp_path, url):
    policy = DownloadPolicy()
    downloader = Downloader(policy, HostLimiter(policy), threading.Event())
    with closing(downloader), pytest.raises(DownloadError, match="URL"):
        downloader.download_file(url, tmp_path / "file")
