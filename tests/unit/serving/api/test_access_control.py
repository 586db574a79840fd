"""Which clients and origins the service accepts, with and without an API key."""

import pytest

from support.client import Client
from support.serving import PortalTransport, run_local_service

API_KEY = "a key for the tests"


def create_remote_client(client):
    """Return a copy of the in-process `client` whose ASGI client address is not loopback."""
    transport = PortalTransport(client.app, client.portal, client_host="192.0.2.1")
    return Client(client.url, transport=transport, headers=client.headers)


@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("/v1/videos", {}, 200),
        ("/v1/videos", {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ("/v1/videos", {"Host": "[::1]:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ("/v1/videos", {"Origin": "http://other.example"}, 403),
        ("/v1/videos", {"Origin": "null"}, 403),
        ("/v1/videos", {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ("/v1/videos", {"Host": "other.example", "Origin": "http://other.example"}, 403),
        ("/v1/videos", {"Host": "127.0.0.1.other.example"}, 403),
        ("/v1/videos", {"Host": "["}, 403),
        ("/v1/videos", {"Sec-Fetch-Site": "same-site"}, 403),
        ("/v1/videos", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_access_without_key_requires_loopback_host_and_same_origin(
    client, path, headers, expected_status
):
    response = client.get(path, headers=headers)
    assert response.status_code == expected_status
    assert "access-control-allow-origin" not in response.headers
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_access_without_key_rejects_remote_client(client):
    assert create_remote_client(client).get("/v1/videos").status_code == 403


def test_access_control_requires_api_key_except_for_public_paths(
    sevit_export, store_location, monkeypatch
):
    monkeypatch.setenv("VIDRAY_API_KEY", API_KEY)
    with run_local_service(model=sevit_export, store=store_location, uploads=False) as client:
        for path in ("/", "/page/main.js", "/docs", "/openapi.json", "/healthz"):
            assert client.get(path).status_code == 200
        for path in ("/v1/videos", "/v1/models", "/metrics", "/v1/frames/a", "/v1/service"):
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": API_KEY}):
                assert client.get(path, headers=headers).status_code == 401
        client.headers["Authorization"] = f"Bearer {API_KEY}"
        remote_client = create_remote_client(client)
        assert remote_client.get("/v1/videos", headers={"Host": "vidray.example"}).is_success

        cookie = client.post("/v1/session").headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie
        del client.headers["Authorization"]
        assert client.get("/v1/frames/other").status_code == 200
        assert client.delete("/v1/videos/other").status_code == 401
