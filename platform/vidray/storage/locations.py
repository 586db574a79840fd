"""A location is a local path or a storage URI such as `s3://bucket/key?endpoint_override=host`."""

import hashlib
import os
import posixpath
import re
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from vidray.errors import VidrayError

_SCHEME_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_QUERY_PARAMETER_PATTERN = re.compile(r"""(?<=[?&])([\w.-]{1,64})=(?!redacted-)([^\s&#"'\\]+)""")
_SECRET_NAME_PATTERN = re.compile(
    r"token|signature|secret|passw|credential|(api|access).?key|^(sig|key|auth|hmac)$", re.I
)


def get_scheme(location: str) -> str:
    """Return the URI scheme of `location` in lower case, or an empty string for a local path."""
    scheme_match = _SCHEME_PATTERN.match(location)
    return scheme_match[1].lower() if scheme_match else ""


def redact_credentials(text: str) -> str:
    """Return `text` without the credentials of any URI in it, for logs, errors and stored files.

    The value of a query parameter that matches `_SECRET_NAME_PATTERN` is replaced by its hash, so
    URLs that differ only in that value stay distinct.
    """
    return _QUERY_PARAMETER_PATTERN.sub(_redact_parameter, re.sub(r"(?<=://)[^/\s]*@", "", text))


def _redact_parameter(parameter_match: re.Match[str]) -> str:
    parameter_name, value = parameter_match.groups()
    if not _SECRET_NAME_PATTERN.search(parameter_name):
        return parameter_match[0]
    return f"{parameter_name}=redacted-{hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"


def strip_connection_options(location: str) -> str:
    """Return `location` without credentials and connection options, which may vary by run."""
    if not get_scheme(location):
        return location
    uri_parts = urlsplit(location)
    return uri_parts._replace(netloc=uri_parts.netloc.rpartition("@")[2], query="").geturl()


def resolve_location(location: str) -> str:
    """Return `location` in a normalized form that is independent of the working directory."""
    if not get_scheme(location):
        return _resolve_symlinks(os.path.expanduser(location))  # noqa: PTH111
    uri_parts = urlsplit(location)
    if uri_parts.scheme == "file":
        return _resolve_symlinks(unquote(uri_parts.path, errors="surrogateescape"))
    return uri_parts._replace(path=uri_parts.path.rstrip("/")).geturl()


def _resolve_symlinks(path: str) -> str:
    # Keep a file's symlink: in a hub cache or DVC, its target has no suffix or sibling files.
    if os.path.isfile(path):  # noqa: PTH113
        directory, file_name = os.path.split(path)
        return os.path.join(os.path.realpath(directory), file_name)  # noqa: PTH118
    return os.path.realpath(path)


def join_location(location: str, relative_path: str) -> str:
    """Append `relative_path`, which may contain `..`, to `location`. A URI keeps its query."""
    if not get_scheme(location):
        return os.path.normpath(os.path.join(location, relative_path))  # noqa: PTH118
    uri_parts = urlsplit(location)
    path = posixpath.normpath(posixpath.join(uri_parts.path or "/", quote(relative_path)))
    return uri_parts._replace(path=path.rstrip("/")).geturl()


def resolve_filesystem(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `location`, and the path within it.

    For S3, Arrow reads the endpoint from `?endpoint_override=` or else from `AWS_ENDPOINT_URL`.
    """
    location = resolve_location(location)
    if not get_scheme(location):
        return fs.LocalFileSystem(), location
    try:
        return fs.FileSystem.from_uri(location)
    except (pa.ArrowException, OSError) as error:
        raise VidrayError(
            f"Cannot open {location}: {error}. Give a local path or a URI such as s3://bucket/key."
        ) from error
