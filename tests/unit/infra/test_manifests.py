"""Checks the deployment files for consistency with the code and for secure defaults."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from mlflow.server.security_utils import is_allowed_host_header
from packaging.requirements import Requirement
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, ServeDeploySchema

from vidray_serving import application, deployments
from vidray_serving.settings import ServeSettings

REPOSITORY_ROOT = Path(__file__).parents[3]
INFRA_DIRECTORY = REPOSITORY_ROOT / "infra"
SECRET_NAME_PATTERN = re.compile("KEY|TOKEN|SECRET|PASSWORD")


def load_manifests(file_stem):
    documents = yaml.safe_load_all((INFRA_DIRECTORY / "kuberay" / f"{file_stem}.yaml").read_text())
    return {document["kind"]: document for document in documents}


PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
REQUIREMENTS = {
    requirement.name: requirement.specifier
    for requirement in map(Requirement, PYPROJECT["project"]["dependencies"])
}
DOCKERFILE = (INFRA_DIRECTORY / "Dockerfile").read_text()
COMPOSE_SERVICES = yaml.safe_load((INFRA_DIRECTORY / "compose.yaml").read_text())["services"]
JOB_SPEC = load_manifests("job")["RayJob"]["spec"]
SERVICE_SPEC = load_manifests("service")["RayService"]["spec"]
CLUSTER_SPECS = {
    "cluster": load_manifests("cluster")["RayCluster"]["spec"],
    "job": JOB_SPEC["rayClusterSpec"],
    "service": SERVICE_SPEC["rayClusterConfig"],
}
[SERVE_APPLICATION] = yaml.safe_load(SERVICE_SPEC["serveConfigV2"])["applications"]


@pytest.fixture(params=CLUSTER_SPECS)
def cluster_spec(request):
    return CLUSTER_SPECS[request.param]


def get_pod_specs(cluster):
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [group["template"]["spec"] for group in groups]


def get_containers(cluster):
    return [container for pod in get_pod_specs(cluster) for container in pod["containers"]]


def get_node_types(cluster):
    """Return the worker groups of the `cluster` spec as Ray's autoscaler parses them."""
    resource = {"metadata": {"name": "vidray", "namespace": "default"}, "spec": cluster}
    return _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]


def test_dockerignore_includes_only_wheel_inputs():
    lines = (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
    ignore_rules = [line for line in lines if not line.startswith("#")]
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    expected_paths = {Path(package).parts[0] for package in packages}
    expected_paths |= {
        "LICENSE",
        "constraints.txt",
        "pyproject.toml",
        PYPROJECT["project"]["readme"],
    }
    assert ignore_rules[0] == "*"
    assert {rule[1:] for rule in ignore_rules if rule.startswith("!")} == expected_paths


def test_gpu_image_faiss_satisfies_requirement():
    [version] = re.findall(r"faiss-gpu==(\S+)", DOCKERFILE)
    assert version in REQUIREMENTS["faiss-cpu"]


@pytest.mark.parametrize("service_name", COMPOSE_SERVICES)
def test_compose_has_no_default_secret_and_publishes_on_loopback(service_name):
    service = COMPOSE_SERVICES[service_name]
    for variable, value in service["environment"].items():
        if SECRET_NAME_PATTERN.search(variable):
            assert re.fullmatch(r"\$\{\w+:\?[^}]+\}", value)
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    if "build" in service:
        assert f" AS {service['build']['target']}\n" in DOCKERFILE


@pytest.mark.parametrize("service_name", ["head", "worker", "gpu-worker"])
def test_compose_nodes_require_token_and_are_allowed_by_mlflow(service_name):
    environment = COMPOSE_SERVICES[service_name]["environment"]
    assert environment["RAY_AUTH_MODE"] == "token"
    assert {"RAY_AUTH_TOKEN", "VIDRAY_API_KEY"} <= environment.keys()
    options = dict(argument.split("=") for argument in COMPOSE_SERVICES["mlflow"]["command"][2:])
    host = environment["MLFLOW_TRACKING_URI"].removeprefix("http://")
    assert is_allowed_host_header(options["--allowed-hosts"].split(","), host)


def test_clusters_use_pinned_ray_version(cluster_spec):
    assert cluster_spec["rayVersion"] in REQUIREMENTS["ray"]
    assert (
        f"ray=={cluster_spec['rayVersion']}"
        in (REPOSITORY_ROOT / "constraints.txt").read_text().split()
    )


def test_clusters_require_token_and_read_keys_from_secret(cluster_spec):
    assert cluster_spec["authOptions"] == {"mode": "token"}
    for container in get_containers(cluster_spec):
        for variable in container["env"]:
            assert variable["name"] != "RAY_AUTH_MODE"
            if SECRET_NAME_PATTERN.search(variable["name"]):
                assert "value" not in variable
                assert variable["valueFrom"]["secretKeyRef"].keys() == {"name", "key"}


def test_cpu_and_gpu_groups_autoscale(cluster_spec):
    assert cluster_spec["enableInTreeAutoscaling"]
    node_types_by_group = get_node_types(cluster_spec)
    for group, gpu_count in (("cpu", 0), ("gpu", 1)):
        assert node_types_by_group[group]["min_workers"] < node_types_by_group[group]["max_workers"]
        assert node_types_by_group[group]["resources"].get("GPU", 0) == gpu_count
    for container in get_containers(cluster_spec):
        has_gpu = "nvidia.com/gpu" in container["resources"]["limits"]
        assert container["image"].endswith(":gpu" if has_gpu else ":cpu")


def test_job_stores_checkpoints_in_bucket():
    program, command, recipe, *overrides = shlex.split(JOB_SPEC["entrypoint"])
    settings = dict(override.split("=") for override in overrides)
    assert (program, command) == ("vidray", "run")
    assert (REPOSITORY_ROOT / "jobs/vidray_jobs/recipes" / f"{recipe}.yaml").is_file()
    assert JOB_SPEC["backoffLimit"] > 0
    assert settings["store"].startswith("s3://")
    assert settings["checkpoint_folder"].startswith("s3://")
    assert SERVE_APPLICATION["args"]["store"] == settings["store"]
    assert SERVE_APPLICATION["args"]["model"] == f"models:/{recipe}@{settings['alias']}"


def test_serve_config_is_valid_and_replicas_fit_one_node():
    ServeDeploySchema.model_validate(yaml.safe_load(SERVICE_SPEC["serveConfigV2"]))
    ServeSettings.model_validate(SERVE_APPLICATION["args"])
    assert (
        SERVE_APPLICATION["import_path"] == f"{application.__name__}:{application.build.__name__}"
    )
    node_types_by_group = get_node_types(CLUSTER_SPECS["service"])
    for deployment in SERVE_APPLICATION["deployments"]:
        assert inspect.isclass(getattr(deployments, deployment["name"]))
        # Ray would ignore a misspelt key.
        assert deployment.keys() <= DeploymentSchema.model_fields.keys()
        assert deployment["autoscaling_config"].keys() <= AutoscalingConfig.model_fields.keys()
        actor_options = deployment["ray_actor_options"]
        node_resources = node_types_by_group["gpu" if actor_options.get("num_gpus") else "cpu"][
            "resources"
        ]
        assert actor_options["num_cpus"] <= node_resources["CPU"]


def test_serving_pods_have_api_key_and_library_volume():
    volume_claim = load_manifests("service")["PersistentVolumeClaim"]
    assert volume_claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for pod in get_pod_specs(CLUSTER_SPECS["service"]):
        [container], [volume] = pod["containers"], pod["volumes"]
        assert "VIDRAY_API_KEY" in {variable["name"] for variable in container["env"]}
        assert volume["persistentVolumeClaim"]["claimName"] == volume_claim["metadata"]["name"]
        volume_mount = {"name": volume["name"], "mountPath": SERVE_APPLICATION["args"]["library"]}
        assert volume_mount in container["volumeMounts"]
