"""The manifests, against a real API server on loopback. It has no nodes, so no pod runs.

KUBERAY_CRDS may name a directory with KubeRay's CRDs, as YAML that may be gzipped. Without it a RayJob's own fields
go unchecked, and only its pods are.
"""

import gzip
import json
import os
import re
import secrets
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from conftest import REPOSITORY_ROOT, find_free_port, find_tool, read_code_blocks, wait_until

from graphsage_dist.cli import COMMANDS
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.database.server.process import SETTINGS

pytestmark = pytest.mark.slow
CRD_DIRECTORY = os.environ.get("KUBERAY_CRDS")
SCHEMALESS_RAYJOB_CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayjobs.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {kind: RayJob, plural: rayjobs}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
DRY_RUN_ARGUMENTS = ("apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-")


def read_crd(path):
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes()).decode()
    return path.read_text()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A function that runs kubectl against a new API server, as the user "admin" or "weekly"."""
    home_directory = tmp_path_factory.mktemp("k8s")
    tokens = {"admin": secrets.token_hex(), "weekly": secrets.token_hex()}
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    peer_url = f"http://127.0.0.1:{find_free_port()}"
    port = find_free_port()
    (home_directory / "tokens").write_text(
        f"{tokens['admin']},admin,1,system:masters\n"
        f"{tokens['weekly']},system:serviceaccount:graphsage:graphsage-weekly,2"
    )
    subprocess.run([find_tool("openssl"), "genrsa", "-out", home_directory / "key"], check=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(home_directory / "apiserver.crt")}
    for user, token in tokens.items():
        context = {"cluster": "c", "user": "u", "namespace": "graphsage"}
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": context}],
            "current-context": "x",
        }
        (home_directory / user).write_text(json.dumps(kubeconfig))

    def run_kubectl(*arguments, stdin="", check=True, user="admin", program="kubectl"):
        path = f"{Path(find_tool('kubectl')).parent}:{os.defpath}"
        environment = {"KUBECONFIG": home_directory / user, "HOME": home_directory, "PATH": path}
        process = subprocess.run([program, *arguments], input=stdin, env=environment, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stderr
        return process

    etcd_options = f"--listen-client-urls={etcd_url} --advertise-client-urls={etcd_url} --listen-peer-urls={peer_url}"
    api_options = f"""--etcd-servers={etcd_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens
        --authorization-mode=RBAC
        --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test
        --disable-admission-plugins=ServiceAccount"""
    with ExitStack() as stack:
        log = stack.enter_context((home_directory / "log").open("w"))
        for name, options in (("etcd", etcd_options), ("kube-apiserver", api_options)):
            server = stack.enter_context(
                subprocess.Popen([find_tool(name), *options.split()], cwd=home_directory, stderr=log)
            )
            stack.callback(server.kill)
        wait_until(lambda: run_kubectl("get", "--raw=/readyz", check=False).returncode == 0, 120)
        files = sorted(Path(CRD_DIRECTORY).glob("*.yaml*")) if CRD_DIRECTORY else []
        crds = [read_crd(path) for path in files]
        run_kubectl("create", "-f-", stdin="\n---\n".join(crds or [SCHEMALESS_RAYJOB_CRD]))
        wait_until(lambda: run_kubectl("get", "rayjobs", check=False).returncode == 0, 60)
        run_kubectl("apply", "--server-side", "-f", REPOSITORY_ROOT / "k8s/base/namespace.yaml")
        yield run_kubectl


@pytest.fixture(params=["base", "cpu"])
def manifests(request):
    process = subprocess.run(
        [find_tool("kubectl"), "kustomize", REPOSITORY_ROOT / "k8s" / request.param], check=True, capture_output=True
    )
    return list(yaml.safe_load_all(process.stdout))


def find_manifest(manifests, kind):
    [manifest] = [item for item in manifests if item["kind"] == kind]
    return manifest


def to_neo4j_setting(variable_name):
    """Return the setting that the Neo4j image reads from the environment variable `variable_name`."""
    return variable_name[len("NEO4J_") :].replace("_", ".").replace("..", "_")


def iter_pod_specs(item):
    if isinstance(item, dict) and "containers" in item:
        yield item
    elif isinstance(item, dict):
        yield from iter_pod_specs(list(item.values()))
    elif isinstance(item, list):
        for element in item:
            yield from iter_pod_specs(element)


def test_manifests_and_pods_pass_the_restricted_pod_security_policy(kubectl, manifests):
    kubectl(*DRY_RUN_ARGUMENTS, stdin=yaml.dump_all(manifests))
    pods = list(iter_pod_specs(manifests))
    assert len(pods) == 7
    for spec in pods:
        claims = [] if "volumes" in spec else [{"name": "data", "emptyDir": {}}]  # a StatefulSet adds its own
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"volumes": claims, **spec}}
        kubectl(*DRY_RUN_ARGUMENTS, stdin=json.dumps(pod))
        assert all(container["resources"]["limits"].keys() >= {"cpu", "memory"} for container in spec["containers"])
    pod["spec"]["securityContext"] = {}
    assert "runAsNonRoot" in kubectl(*DRY_RUN_ARGUMENTS, stdin=json.dumps(pod), check=False).stderr


@pytest.mark.skipif(not CRD_DIRECTORY, reason="KUBERAY_CRDS names no directory with KubeRay's schemas")
def test_kuberay_schema_rejects_unknown_field(kubectl, manifests):
    job = find_manifest(manifests, "RayJob")
    job["spec"]["rayClusterSpec"]["authOption"] = {}
    assert "authOption" in kubectl(*DRY_RUN_ARGUMENTS, stdin=json.dumps(job), check=False).stderr


def test_cron_job_recreates_the_ray_job_with_limited_permissions(kubectl, manifests):
    kubectl("apply", "--server-side", "-f-", stdin=yaml.dump_all(manifests))
    program, *arguments = next(iter_pod_specs(find_manifest(manifests, "CronJob")))["containers"][0]["command"]
    jobs = []
    for _ in range(2):
        kubectl(*arguments, program=program, user="weekly")
        jobs.append(json.loads(kubectl("get", "rayjob", "graphsage", "-ojson").stdout))
    template = json.loads(kubectl("get", "rayjob", "graphsage-template", "-ojson").stdout)
    assert jobs[1]["spec"] == template["spec"] | {"suspend": False}
    assert jobs[0]["metadata"]["uid"] != jobs[1]["metadata"]["uid"]
    assert "Forbidden" in kubectl("get", "secrets", user="weekly", check=False).stderr
    kubectl("delete", "rayjobs", "--all")


def test_documented_kubectl_commands_succeed(kubectl, tmp_path):
    [script] = [text for _, text in read_code_blocks("docs/clusters.md", "sh") if text.startswith("kubectl")]
    (tmp_path / "k8s").symlink_to(REPOSITORY_ROOT / "k8s")
    for name in ("password", "aws.env", "token"):
        (tmp_path / name).write_text("KEY=value")
    assert "job.batch/first created" in kubectl("-ec", f"cd {tmp_path}\n{script}", program="sh").stdout


def test_ray_job_entrypoint_composes_and_matches_pod_resources(manifests):
    job = find_manifest(manifests, "RayJob")["spec"]
    program, command, *overrides = shlex.split(job["entrypoint"])
    config, _, source, _ = compose_settings(overrides)
    assert (program, command in COMMANDS) == ("graphsage-dist", True)

    cluster = job["rayClusterSpec"]
    samplers, trainers = cluster["workerGroupSpecs"]
    head, *_, trainer = (pod["containers"][0] for pod in iter_pod_specs([cluster["headGroupSpec"], trainers]))
    limits = trainer["resources"]["limits"]
    assert (samplers["replicas"], trainers["replicas"]) == (config.cluster.partitions, config.cluster.trainers)
    assert (limits["cpu"], "nvidia.com/gpu" in limits) == (config.cluster.threads, config.cluster.device == "cuda")
    mounts = {mount["mountPath"] for mount in head["volumeMounts"]}
    assert {str(Path(path).parent) for path in (source.path, config.workspace, config.neo4j.password_file)} <= mounts
    assert config.neo4j.uri == f"bolt://{find_manifest(manifests, 'StatefulSet')['spec']['serviceName']}:7687"
    assert f"\nray=={cluster['rayVersion']}\n" in (REPOSITORY_ROOT / "constraints.txt").read_text()
    assert (
        head["image"]
        == "graphsage-dist:" + re.search(r'version = "(.*)"', (REPOSITORY_ROOT / "pyproject.toml").read_text())[1]
    )


def test_serving_deployment_uses_the_storage_and_graph_of_the_ray_job(manifests):
    [container] = next(iter_pod_specs(find_manifest(manifests, "Deployment")))["containers"]
    config = compose_settings(container["command"][2:]).config
    job = compose_settings(shlex.split(find_manifest(manifests, "RayJob")["spec"]["entrypoint"])[2:]).config
    assert container["command"][1] in COMMANDS
    assert (config.storage, config.neo4j) == (job.storage, job.neo4j)
    assert config.serve.port == container["ports"][0]["containerPort"]


def test_neo4j_is_cluster_internal_and_has_telemetry_disabled(manifests):
    assert not any("type" in item["spec"] for item in manifests if item["kind"] == "Service")
    variables = next(iter_pod_specs(find_manifest(manifests, "StatefulSet")))["containers"][0]["env"]
    settings = {to_neo4j_setting(item["name"]): item.get("value") for item in variables}
    expected_keys = [key for key in SETTINGS if re.search("usage_report|allow_telemetry|http|vector", key)]
    assert [settings[key] for key in expected_keys] == [SETTINGS[key] for key in expected_keys]
