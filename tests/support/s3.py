"""A real S3 server: SeaweedFS."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest
from pyarrow import fs

from support.processes import allocate_port, wait_for_server

KEY, SECRET = "vidray-test-key", "vidray-test-secret"
STARTUP_TIMEOUT_SECONDS = 90


@contextmanager
def run_s3_server(directory, host="127.0.0.1"):
    """Serve `directory` on `host`; yield a function that maps a key to its URI with credentials."""
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI needs SeaweedFS's `weed` on PATH"
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{component}.port{suffix}": allocate_port()
        for component in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    options = ports | {
        "dir": directory,
        "ip": host,
        "ip.bind": host,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": directory / "filer.sock",
        "s3": "true",
        "s3.config": directory / "s3.json",
        "s3.localSocket": directory / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    query_string = f"endpoint_override={host}:{ports['s3.port']}&scheme=http&region=us-east-1"

    def build_uri(key):
        return f"s3://{KEY}:{SECRET}@bucket/{key}?{query_string}"

    log_path = directory / "log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, cwd=directory) as process,
    ):
        try:
            wait_for_server(
                process,
                lambda: is_listening(ports["s3.port"], host),
                log_path,
                STARTUP_TIMEOUT_SECONDS,
            )
            filesystem, bucket = fs.FileSystem.from_uri(
                f"{build_uri('')}&allow_bucket_creation=true"
            )
            filesystem.create_dir(bucket)
            yield build_uri
        finally:
            process.kill()


def build_aws_environment(uri):
    """Return the environment variables that point a plain `s3://bucket` at the server of `uri`."""
    return {
        "AWS_ENDPOINT_URL": f"http://{parse_qs(urlsplit(uri).query)['endpoint_override'][0]}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def is_listening(port, host):
    with socket.socket() as client_socket:
        return client_socket.connect_ex((host, port)) == 0
