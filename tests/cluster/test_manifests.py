import os
import secrets
import shutil
import subprocess

import pytest
import yaml
from minio import Minio, S3Error

from melaflow.pipelines.cluster.launcher import Provider, resolve_provider
from melaflow.pipelines.placement import PIPELINE_ROOT, SECRET
from melaflow.store import open_store
from tests.cluster.control_plane import wait_until
from tests.minio_server import MinioServer

OVERLAYS = ["standalone", "multi-user", "existing-minio"]


@pytest.fixture(scope="module")
def manifests(require_program, repository):
    kubectl = require_program("kubectl")
    return {
        overlay.name: subprocess.check_output([kubectl, "kustomize", overlay], text=True)
        for overlay in (repository / "manifests/overlays").iterdir()
    }


def test_every_overlay_is_tested(manifests):
    assert set(manifests) == set(OVERLAYS)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_it_strictly_and_as_restricted_pods(kubernetes, manifests, overlay):
    (namespace,) = {
        each["metadata"].get("namespace") for each in yaml.safe_load_all(manifests[overlay])
    } - {None}
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    namespace_object = {"apiVersion": "v1", "kind": "Namespace"}
    namespace_object["metadata"] = {"name": namespace, "labels": labels}
    assert kubernetes.kubectl("apply", "-f-", text=yaml.dump(namespace_object)).returncode == 0

    strict_flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    applied = kubernetes.kubectl("apply", *strict_flags, "-f-", text=manifests[overlay])
    assert applied.returncode == 0, applied.stderr
    misspelt = manifests[overlay].replace("automountService", "automontService")
    assert (
        "unknown field" in kubernetes.kubectl("apply", *strict_flags, "-f-", text=misspelt).stderr
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_it_holds_no_password_and_opens_nothing_to_the_outside(manifests, overlay):
    objects = list(yaml.safe_load_all(manifests[overlay]))
    assert not {"Secret", "Ingress"} & {each["kind"] for each in objects}
    assert all(each["spec"]["type"] == "ClusterIP" for each in objects if each["kind"] == "Service")
    for pod in (each["spec"]["template"] for each in objects if "template" in each.get("spec", {})):
        for variable in pod["spec"]["containers"][0]["env"]:
            assert "valueFrom" in variable or not variable["name"].endswith(("PASSWORD", "KEY"))


def find_object(manifest, kind, name):
    objects = yaml.safe_load_all(manifest)
    (match,) = (
        each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name)
    )
    return match


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_only_melaflows_bucket_is_redirected(manifests, overlay):
    launcher = find_object(manifests[overlay], "ConfigMap", "kfp-launcher")["data"]
    config = find_object(manifests[overlay], "ConfigMap", "melaflow")["data"]
    assert set(launcher) == {"providers"}
    ours = resolve_provider(launcher["providers"], PIPELINE_ROOT)
    assert (ours.endpoint, ours.secret_ref["secretName"]) == (config["MINIO_ENDPOINT"], SECRET)
    assert ours.disable_ssl == ours.endpoint.startswith("http://")
    assert resolve_provider(launcher["providers"], "s3://other/runs") == Provider("", False, None)
    assert resolve_provider(launcher["providers"], "minio://mlpipeline/v2/artifacts") is None


@pytest.mark.parametrize("verb", ["create", "apply"])
def test_the_other_keys_of_an_existing_launcher_survive(kubernetes, manifests, verb):
    """KFP's profile controller creates the ConfigMap, and a standalone installation applies it."""
    namespace = f"launcher-{verb}"
    kubernetes.kubectl("create", "namespace", namespace)
    ours = find_object(manifests["standalone"], "ConfigMap", "kfp-launcher")
    ours["metadata"]["namespace"] = namespace
    existing = ours | {"data": {"defaultPipelineRoot": "gs://team/artifacts"}}
    assert kubernetes.kubectl(verb, "-f-", text=yaml.dump(existing)).returncode == 0
    if verb == "apply":  # The next apply would delete the keys that this annotation lists.
        removal = "kubectl.kubernetes.io/last-applied-configuration-"
        kubernetes.kubectl("-n", namespace, "annotate", "configmap", "kfp-launcher", removal)
    for _ in range(2):
        assert kubernetes.kubectl("apply", "-f-", text=yaml.dump(ours)).returncode == 0
    data = kubernetes.core.read_namespaced_config_map("kfp-launcher", namespace).data
    assert data == existing["data"] | ours["data"]


@pytest.mark.parametrize("overlay", ["multi-user", "existing-minio"])
def test_each_profile_keeps_its_own_right_to_list_nodes(kubernetes, repository, tmp_path, overlay):
    def can_list_nodes(namespace):
        impersonation = f"--as=system:serviceaccount:{namespace}:melaflow"
        return kubernetes.kubectl(impersonation, "auth", "can-i", "list", "nodes").returncode == 0

    directories = {}
    for namespace in (f"{overlay}-first", f"{overlay}-second"):
        copy = shutil.copytree(repository / "manifests", tmp_path / namespace)
        directories[namespace] = copy / "overlays" / overlay
        file = directories[namespace] / "kustomization.yaml"
        file.write_text(yaml.dump(yaml.safe_load(file.read_text()) | {"namespace": namespace}))
        kubernetes.kubectl("create", "namespace", namespace)
        applied = kubernetes.kubectl("apply", "-k", directories[namespace])
        assert applied.returncode == 0, applied.stderr
    first, second = directories
    wait_until(lambda: can_list_nodes(second))
    assert can_list_nodes(first)
    kubernetes.kubectl("delete", "--wait=false", "-k", directories[second])
    wait_until(lambda: not can_list_nodes(second))
    assert can_list_nodes(first)


def test_the_bucket_job_can_run_twice_and_its_user_reaches_only_that_bucket(
    require_program, repository, tmp_path, monkeypatch, request
):
    require_program("mc")
    server = MinioServer(require_program("minio"), tmp_path)
    server.start()
    request.addfinalizer(server.kill)
    user = server.env | {"MINIO_ACCESS_KEY": "steps", "MINIO_SECRET_KEY": secrets.token_hex(24)}
    root = {"MINIO_ROOT_USER": server.access_key, "MINIO_ROOT_PASSWORD": server.secret_key}
    env = user | root | {"PATH": os.environ["PATH"], "MC_CONFIG_DIR": str(tmp_path / "mc")}
    for _ in range(2):
        command = ["sh", repository / "manifests/components/minio/make-bucket.sh"]
        job = subprocess.run(command, env=env, capture_output=True, text=True)
        assert job.returncode == 0, job.stderr
        for secret in (user["MINIO_SECRET_KEY"], server.secret_key):
            assert secret not in job.stdout + job.stderr

    for name, value in user.items():
        monkeypatch.setenv(name, value)
    store = open_store("s3://melaflow/store")
    store.check_writable()
    store.write("large", bytes(6 << 20))  # in several parts
    assert store.list() == ["large"]
    server.bucket("private")
    limited = Minio(server.address, "steps", user["MINIO_SECRET_KEY"], secure=False)
    with pytest.raises(S3Error, match="AccessDenied"):
        list(limited.list_objects("private"))


def test_actionlint_passes_the_workflows(require_program, repository):
    workflows = sorted((repository / ".github/workflows").iterdir())
    assert workflows
    linted = subprocess.run([require_program("actionlint"), *workflows], capture_output=True)
    assert linted.returncode == 0, linted.stdout.decode()


def test_the_api_server_accepts_the_serve_component_as_a_restricted_pod(kubernetes, repository):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace"}
    namespace["metadata"] = {"name": "serving", "labels": labels}
    assert kubernetes.kubectl("apply", "-f-", text=yaml.dump(namespace)).returncode == 0
    flags = ("--namespace=serving", "--dry-run=server", "--validate=strict", "--warnings-as-errors")
    applied = kubernetes.kubectl(
        "apply", *flags, "-k", str(repository / "manifests/components/serve")
    )
    assert applied.returncode == 0, applied.stderr
    assert "deployment.apps/melaflow-serve" in applied.stdout
