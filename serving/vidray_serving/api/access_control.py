"""Access control: loopback clients from the same origin, or clients with the API key."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vidray_serving import api_key
from vidray_serving.api.error_handlers import create_error_response

DOCUMENT_PATHS = ("/", "/docs", "/v1/docs")
PUBLIC_PATHS = (*DOCUMENT_PATHS, "/openapi.json", "/v1/openapi.json", "/healthz")
PUBLIC_PREFIXES = ("/page/", "/static-offline-docs/")
MEDIA_PREFIXES = ("/v1/frames/", "/v1/files/")
CONTENT_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# `DOCS_POLICY` allows 'unsafe-inline', because an inline script starts Swagger UI.
DOCS_POLICY = "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'"
SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


class AccessControlMiddleware:
    """Rejects unauthorized requests, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, key_digest: str | None) -> None:
        self._app = app
        self._key_digest = key_digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                is_docs_path = scope["path"] == "/docs"
                headers["Content-Security-Policy"] = DOCS_POLICY if is_docs_path else CONTENT_POLICY
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        response_app = self._check_access(HTTPConnection(scope)) or self._app
        return await response_app(scope, receive, send_with_headers)

    def _check_access(self, request: HTTPConnection) -> Response | None:
        if _is_cross_site(request):
            return create_error_response(403, "Cross-site requests are rejected.")
        if self._key_digest:
            if _is_authorized(request, self._key_digest):
                return None
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY."
            return create_error_response(401, message, {"WWW-Authenticate": "Bearer"})
        # Under `serve deploy`, the Serve config may bind the proxy to any address.
        if not (request.client and api_key.is_loopback(request.client.host)):
            message = f"Without {api_key.KEY_VARIABLE}, only loopback clients are served."
            return create_error_response(403, message)
        # With DNS rebinding, another site's requests to this machine count as same-origin.
        if not api_key.is_loopback(_parse_host_name(request.headers.get("host", ""))):
            message = f"Without {api_key.KEY_VARIABLE}, the Host header must be localhost."
            return create_error_response(403, message)
        return None


def _is_cross_site(request: HTTPConnection) -> bool:
    headers = request.headers
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return True
    # `<img>` and `<video>` requests have no Origin header. Allow navigation to `DOCUMENT_PATHS`.
    is_navigation = headers.get("sec-fetch-dest") == "document"
    is_exempt = is_navigation and request.scope["path"] in DOCUMENT_PATHS
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_exempt


def _is_authorized(request: HTTPConnection, key_digest: str) -> bool:
    path = request.scope["path"]
    if path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIXES):
        return True
    media_token = request.cookies.get(api_key.MEDIA_COOKIE, "")
    if path.startswith(MEDIA_PREFIXES) and api_key.is_valid_media_token(media_token, key_digest):
        return True
    auth_scheme, _, request_key = request.headers.get("authorization", "").partition(" ")
    return auth_scheme.lower() == "bearer" and api_key.is_valid_key(request_key.strip(), key_digest)


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
