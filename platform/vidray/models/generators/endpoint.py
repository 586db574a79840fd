"""Parsing the name of a remote model: `http(s)://host:port/v1#MODEL`."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from vidray.errors import ModelError

KEY_VARIABLE = "VIDRAY_ENDPOINT_KEY"


def is_endpoint(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    """The served model's name, or an empty string to select the server's only model."""

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse and validate `name`. Error messages omit it, because it may contain credentials."""
        url, _, model = name.partition("#")
        if "@" in url or "?" in url:
            raise ModelError(
                "An endpoint's name is logged, so it must not contain a user, password or query. "
                f"Put the key in {KEY_VARIABLE}."
            )
        try:
            url_parts = urlsplit(url)
            is_valid = bool(url_parts.hostname) and url_parts.port != 0 and url.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ModelError("The endpoint's host or port is invalid. Write http://HOST:PORT/v1.")
        return cls(url.rstrip("/"), model)
