"""API key authentication. Replicas receive only the key's SHA-256 digest."""

import hashlib
import hmac
import ipaddress
import os

from vidray.errors import VidrayError

KEY_VARIABLE = "VIDRAY_API_KEY"
MEDIA_COOKIE = "vidray_media"


def read_api_key() -> str | None:
    """Return the value of `VIDRAY_API_KEY`, or None if it is unset or blank."""
    api_key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise VidrayError(f"{KEY_VARIABLE} must be one line of ASCII characters.")
    return api_key or None


def read_api_key_digest() -> str | None:
    return _compute_digest(api_key) if (api_key := read_api_key()) else None


def is_valid_key(request_key: str, key_digest: str) -> bool:
    return hmac.compare_digest(_compute_digest(request_key), key_digest)


def compute_media_token(key_digest: str) -> str:
    """Hash `key_digest` into a cookie for `<img>` and `<video>`, which cannot send headers."""
    return _compute_digest(f"media {key_digest}")


def is_valid_media_token(request_token: str, key_digest: str) -> bool:
    return is_valid_key(request_token, _compute_digest(compute_media_token(key_digest)))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
