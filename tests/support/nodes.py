"""Ray nodes on one machine, each in its own network, PID and mount namespaces."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import wait_until

BRIDGE_ADDRESS, HEAD_ADDRESS = "10.77.0.1", "10.77.0.10"
NODE_MOUNT_PATH = "/mnt"
"""The path at which each node mounts its private directory."""
BIN_DIRECTORY = Path(sys.executable).parent


def run_host_command(command):
    subprocess.run(shlex.split(command), check=True)


def create_bridge():
    """Create the bridge that connects the nodes and this process, which has no other network."""
    interface_names = [name for _, name in socket.if_nameindex()]
    assert interface_names == ["lo"], "Run `make test-cluster` for an empty network namespace."
    run_host_command("ip link set lo up")
    run_host_command("ip link add bridge0 type bridge")
    run_host_command(f"ip address add {BRIDGE_ADDRESS}/24 dev bridge0")
    run_host_command("ip link set bridge0 up")


class Node:
    """A node with the IP `address`, which mounts `directory` at `NODE_MOUNT_PATH`."""

    def __init__(self, address, directory, environment):
        self.address, self.directory = address, directory
        for name in ("home", "tmp"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        # Without `ray_bootstrap_config.yaml`, Ray's dashboard queries cloud metadata services.
        (directory / "home" / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = environment | {
            "HOME": f"{NODE_MOUNT_PATH}/home",
            "TMPDIR": f"{NODE_MOUNT_PATH}/tmp",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        init_commands = [
            f"mount --bind {directory} {NODE_MOUNT_PATH}",
            # Hide the other nodes' directories, so that no path is shared accidentally.
            f"mount -t tmpfs none {directory.parent}",
            f"touch {NODE_MOUNT_PATH}/ready",
            # As PID 1, the shell reaps orphaned processes.
            "while :; do sleep 3600 & wait; done",
        ]
        unshare_command = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        init_script = " && ".join(init_commands)
        self.unshare_process = subprocess.Popen([*unshare_command, "bash", "-c", init_script])
        wait_until((directory / "ready").exists)
        [self.init_process] = psutil.Process(self.unshare_process.pid).children()
        self.veth_name = f"to{address.rpartition('.')[2]}"
        run_host_command(
            f"ip link add {self.veth_name} type veth peer name eth0 netns {self.init_process.pid}"
        )
        run_host_command(f"ip link set {self.veth_name} master bridge0 up")
        self.run_command(
            f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up"
        )

    def is_running(self):
        return self.unshare_process.poll() is None

    def run_command(self, command):
        nsenter_command = [
            "nsenter",
            f"--target={self.init_process.pid}",
            "--net",
            "--pid",
            "--mount",
        ]
        log_path = self.directory / "commands.log"
        with log_path.open("a") as log_file:
            process = subprocess.run(
                [*nsenter_command, "bash", "-c", f"cd {NODE_MOUNT_PATH} && {command}"],
                env=self.environment,
                stdout=log_file,
                stderr=log_file,
                timeout=180,
            )
        assert process.returncode == 0, log_path.read_text()[-3000:]

    def start_ray(self, cpu_count):
        options = f"--address={HEAD_ADDRESS}:6379"
        if self.address == HEAD_ADDRESS:
            options = f"--head --dashboard-host={HEAD_ADDRESS} --disable-usage-stats"
        options += f" --num-cpus={cpu_count} --object-store-memory={2**28}"
        self.run_command(f"{BIN_DIRECTORY}/ray start {options} --node-ip-address={self.address}")

    def find_processes(self, title):
        """Return the node's processes whose command line contains `title`."""
        matching_processes = []
        for process in self.init_process.children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    matching_processes.append(process)
        return matching_processes

    def kill_node(self):
        """Simulate a power failure: remove the network link first, so that no FIN is sent."""
        if self.is_running():
            run_host_command(f"ip link delete {self.veth_name}")
            os.kill(self.init_process.pid, signal.SIGKILL)
            self.unshare_process.wait()
