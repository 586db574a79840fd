"""A multi-node Ray cluster and an MLflow server, used through `ray job submit`."""

import json
import secrets
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

from support.nodes import BIN_DIRECTORY, BRIDGE_ADDRESS, HEAD_ADDRESS, NODE_MOUNT_PATH, Node
from support.processes import wait_until
from support.s3 import is_listening

REPOSITORY_ROOT = Path(__file__).parents[2]
DASHBOARD_URL = f"http://{HEAD_ADDRESS}:8265"
MLFLOW_PORT = 5000
SOURCE_TREE_OPTIONS = [
    f"--working-dir={REPOSITORY_ROOT}",
    f"--runtime-env={REPOSITORY_ROOT}/infra/runtime-env.yaml",
]
CLUSTER_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "VIDRAY_API_KEY": secrets.token_hex(16),
    "MLFLOW_TRACKING_URI": f"http://{BRIDGE_ADDRESS}:{MLFLOW_PORT}",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    # Reduce CPU contention, since three nodes share this machine's cores.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "OMP_WAIT_POLICY": "passive",
}


class MlflowServer:
    """An MLflow server whose data in `directory` persists across restarts."""

    def __init__(self, directory):
        self.directory = directory

    def start_process(self):
        options = {
            "backend-store-uri": f"sqlite:///{self.directory}/mlflow.db",
            "artifacts-destination": self.directory / "artifacts",
            "host": BRIDGE_ADDRESS,
            "port": MLFLOW_PORT,
            "allowed-hosts": f"{BRIDGE_ADDRESS}:{MLFLOW_PORT}",
            "workers": 1,
        }
        command = ["unshare", "--pid", "--fork", "--kill-child"]
        command += ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", BIN_DIRECTORY / "mlflow"]
        with (self.directory / "log").open("a") as log_file:
            self.process = subprocess.Popen(
                [*command, "server", *(f"--{key}={value}" for key, value in options.items())],
                stdout=log_file,
                stderr=log_file,
                cwd=self.directory,
            )

    def wait_until_listening(self):
        wait_until(lambda: is_listening(MLFLOW_PORT, BRIDGE_ADDRESS), 180)

    def kill_process(self):
        self.process.kill()
        self.process.wait()


class SubmittedJob:
    """A running `ray job submit` process."""

    def __init__(self, entrypoint, log_path, submit_options):
        self.log_path = log_path
        command = [BIN_DIRECTORY / "ray", "job", "submit", f"--address={DASHBOARD_URL}"]
        command += [*submit_options, "--", *entrypoint]
        with log_path.open("w") as log_file:
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file)

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_until(self, condition):
        """Wait until `condition()` is true, and fail if the job exits first."""

        def check_condition():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(check_condition, 400)

    def wait_for_result(self):
        """Return the JSON output of a job that must succeed."""
        assert self.process.wait(900) == 0, self.output
        [json_line] = [line for line in self.output.splitlines() if line.startswith('{"')]
        return json.loads(json_line)

    def wait_for_failure(self):
        """Return the log of a job that must fail."""
        assert self.process.wait(300) != 0, self.output
        return self.output


class Cluster:
    """Nodes that each get a copy of `image_directory`, with the installed wheel and tiny models."""

    def __init__(self, directory, image_directory, environment):
        self.directory, self.image_directory = directory, image_directory
        self.environment = environment | {
            "PYTHONPATH": f"{NODE_MOUNT_PATH}/site",
            "PATH": f"{NODE_MOUNT_PATH}/site/bin:{BIN_DIRECTORY}:/usr/sbin:/usr/bin",
        }
        self.host_numbers, self.job_numbers = count(10), count()
        self.nodes = []

    @property
    def worker_nodes(self):
        return [node for node in self.nodes[1:] if node.is_running()]

    def add_node(self):
        host_number = next(self.host_numbers)
        node_directory = self.directory / "nodes" / str(host_number)
        shutil.copytree(self.image_directory, node_directory)
        self.nodes.append(node := Node(f"10.77.0.{host_number}", node_directory, self.environment))
        node.start_ray(cpu_count=0 if node.address == HEAD_ADDRESS else 2)

    def add_missing_workers(self):
        while len(self.worker_nodes) < 2:
            self.add_node()

    def submit_job(self, *arguments, use_source_tree=False):
        log_path = self.directory / f"job-{next(self.job_numbers)}.log"
        program = ["python", "-m", "vidray_jobs"] if use_source_tree else ["vidray"]
        submit_options = SOURCE_TREE_OPTIONS if use_source_tree else []
        return SubmittedJob([*program, *arguments, "--json"], log_path, submit_options)

    def close(self):
        for node in self.nodes:
            node.kill_node()


def install_wheel(target_directory):
    """Install the latest wheel from `make wheel` into `target_directory`, without dependencies."""
    wheel_paths = (REPOSITORY_ROOT / "dist").glob("vidray-*.whl")
    wheel_path = max(wheel_paths, key=lambda path: path.stat().st_mtime)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*command, f"--target={target_directory}", wheel_path], check=True)
    # Modify one file, so that the wheel's source digest differs from the checkout's.
    with (target_directory / "vidray" / "errors.py").open("a") as file:
        file.write("# installed\n")
