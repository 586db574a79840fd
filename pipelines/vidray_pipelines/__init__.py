"""vidray's distributed jobs: ingest, index, train, evaluate and compare."""

import os

# Libraries read `LIBRARY_DEFAULTS` on import, so set them before any submodule imports a library.
LIBRARY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Under `uv run`, Ray would upload the working directory and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # By default, each request to an unreachable server takes four minutes to fail.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without huge pages, each optimizer step on a CPU page-faults gigabytes in 4 KB pages.
    "THP_MEM_ALLOC_ENABLE": "1",
    # The default of 2 seconds delays the end of each run.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A task on an unresponsive node is retried only after gRPC's keepalive interval and keepalive
    # timeout, which total 7 minutes by default.
    # Ray's servers reject keepalive pings that are less than a minute apart.
    "RAY_grpc_client_keepalive_time_ms": "65000",
    "RAY_grpc_client_keepalive_timeout_ms": "55000",
}
for _name, _value in LIBRARY_DEFAULTS.items():
    os.environ.setdefault(_name, _value)
