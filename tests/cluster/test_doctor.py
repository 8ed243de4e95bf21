"""`melaflow doctor` against a real API server and MinIO, as the manifests' own service account."""

import re
import uuid

import pytest
from kubernetes import client

from melaflow.pipelines.cluster import doctor
from melaflow.pipelines.cluster.server import Health, Server
from tests.cluster.control_plane import wait_until
from tests.minio_server import find_free_port

NAMESPACE = "kubeflow"
GPU_TAINT = "nvidia.com/gpu"
MINIO_ORIGIN = "http://melaflow-minio:9000"


@pytest.fixture(scope="module")
def account(control_plane, repository):
    """A kubeconfig of the service account, after the standalone overlay has been applied."""
    control_plane.kubectl("create", "namespace", NAMESPACE)
    applied = control_plane.kubectl("apply", "-k", repository / "manifests/overlays/standalone")
    assert applied.returncode == 0, applied.stderr
    token = control_plane.kubectl("-n", NAMESPACE, "create", "token", "melaflow").stdout
    return control_plane.write_kubeconfig(token.strip())


@pytest.fixture
def cluster(kubernetes, account, minio_server, monkeypatch):
    """A healthy cluster. `cluster.patch_data(name, KEY=value)` edits a ConfigMap or Secret."""
    core, bucket = kubernetes.core, minio_server.bucket()
    kubernetes.add_node("cpu")
    kubernetes.add_node("gpu", gpus=1, taints=[GPU_TAINT])
    secret = {"metadata": {"name": "melaflow-minio"}, "stringData": minio_server.env}
    core.create_namespaced_secret(NAMESPACE, secret)
    monkeypatch.setenv("MINIO_ENDPOINT", minio_server.endpoint)  # as after a port-forward
    before = {
        name: core.read_namespaced_config_map(name, NAMESPACE).data
        for name in ("melaflow", "kfp-launcher")
    }

    def patch_data(name, **values):
        if name in before:
            core.patch_namespaced_config_map(name, NAMESPACE, {"data": values})
        else:
            core.patch_namespaced_secret(name, NAMESPACE, {"stringData": values})

    patch_data("melaflow", MELAFLOW_CACHE=f"{bucket}/cache")
    if not minio_server.client.bucket_exists("melaflow"):
        minio_server.bucket("melaflow")  # the pipeline root's
    kubernetes.patch_data, kubernetes.store = patch_data, f"{bucket}/store"
    yield kubernetes
    core.delete_collection_namespaced_secret(NAMESPACE)
    for name, data in before.items():
        patch_data(name, **data)


@pytest.fixture
def run_doctor(kfp_server, cluster, account, minio_server):
    """Runs doctor, and returns the text of each check with `status` by its subject."""

    def run(*arguments, env=None, status="FAILED"):
        defaults = {"--kubeconfig": account} | ({} if env else {"--store": cluster.store})
        options = [f"{name}={value}" for name, value in defaults.items() if name not in arguments]
        result = kfp_server.run_command("doctor", *options, *arguments, env=env)
        pattern = r"^(ok|FAILED|skipped) +(\w+) +(.*(?:\n .*)*)"
        results = re.findall(pattern, result.stdout, re.MULTILINE)
        assert len(results) == 6, result.output
        failed = [mark for mark, _, _ in results if mark == "FAILED"]
        assert result.exit_code == bool(failed)
        assert minio_server.secret_key not in result.output
        return {subject: text for mark, subject, text in results if mark == status}

    return run


def test_a_cluster_set_up_from_the_manifests_passes(run_doctor):
    assert run_doctor() == {}


@pytest.mark.parametrize(
    "request_", ["get secret/melaflow-minio-root", "list secrets", "create pods", "patch nodes"]
)
def test_the_service_account_can_do_no_more(kubernetes, account, request_):
    impersonation = f"--as=system:serviceaccount:{NAMESPACE}:melaflow"
    result = kubernetes.kubectl("-n", NAMESPACE, impersonation, "auth", "can-i", *request_.split())
    assert result.stdout.strip() == "no"


def test_an_old_kfp_is_named(run_doctor, kfp_server):
    kfp_server.health = {"apiServerTagName": "2.5.0"}  # as the UI's server says it
    assert "version 2.5.0. Upgrade to 2.14" in run_doctor()["KFP"]


def test_a_cluster_without_gpus_passes_only_with_gpus_0(run_doctor, cluster):
    cluster.core.delete_node("gpu")
    assert "-p gpus=0" in run_doctor()["Nodes"]
    assert run_doctor("-p", "gpus=0") == {}


def test_a_taint_is_named_with_a_toleration_that_works(run_doctor, cluster):
    cluster.core.delete_node("gpu")
    cluster.add_node("reserved", gpus=1, taints=["team"])
    (toleration,) = re.findall(r"reserved has the taint team.*({.*})", run_doctor()["Nodes"])
    assert run_doctor("-p", f"tolerations=[{toleration}]") == {}


def test_each_gpu_node_is_listed_with_its_problem(run_doctor, cluster):
    cluster.add_node("small", gpus=1, labels={"pool": "a"}, memory="1Gi")
    cluster.add_node("drained", gpus=1, labels={"pool": "a"})
    cluster.core.patch_node("drained", {"spec": {"unschedulable": True}})
    text = run_doctor("-p", 'node_selector={"pool": "a"}')["Nodes"]
    for reason in ("gpu lacks the label pool=a", "small has less than", "drained is cordoned"):
        assert reason in text


@pytest.mark.parametrize("gpus", ["0", "1"])
def test_a_cluster_whose_nodes_are_all_tainted_fails(run_doctor, cluster, gpus):
    cluster.core.delete_node("cpu")
    text = run_doctor("-p", f"gpus={gpus}")["Nodes"]
    assert "No node can run check, ingest" in text
    assert f"gpu has the taint {GPU_TAINT}" in text
    cluster.add_node("small", memory="1Gi")
    assert "small has less than" in run_doctor("-p", f"gpus={gpus}")["Nodes"]


def test_an_unsupported_gpu_fails_until_node_selector_excludes_it(run_doctor, cluster):
    cluster.add_node("old", gpus=1, labels={"nvidia.com/gpu.product": "Tesla-V100-SXM2-16GB"})
    cluster.core.patch_node("gpu", {"metadata": {"labels": {"pool": "new"}}})
    assert "old has the GPU Tesla-V100-SXM2-16GB" in run_doctor()["Nodes"]
    assert run_doctor("-p", 'node_selector={"pool": "new"}') == {}
    assert run_doctor("--cuda", "12") == {}
    assert run_doctor("-p", "gpus=0") == {}


def test_the_store_can_come_from_the_environment(run_doctor):
    failed = run_doctor(env={"MELAFLOW_STORE": "s3://absent/variable"})
    assert "s3://absent/variable" in failed["Bucket"]


@pytest.fixture
def deploy_ui(cluster):
    """Creates a Deployment whose service account has no rights. Returns that account's name."""
    apps = client.AppsV1Api(cluster.core.api_client)

    def deploy(name="ml-pipeline-ui", env=()):
        labels, account = {"app": name}, f"ui-{uuid.uuid4().hex}"
        container = {"name": name, "image": "ui", "env": list(env)}
        pod = {"serviceAccountName": account, "containers": [container]}
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        apps.create_namespaced_deployment(NAMESPACE, {"metadata": {"name": name}, "spec": spec})
        return account

    yield deploy
    apps.delete_collection_namespaced_deployment(NAMESPACE)
    cluster.kubectl("-n", NAMESPACE, "delete", "role,rolebinding", "melaflow-ui")
    cluster.kubectl("-n", NAMESPACE, "delete", "configmap", "pipeline-install-config")


def allow_secret_access(cluster, account):
    """Binds the role that `doctor` itself has, which includes the Secret."""
    subject = f"--serviceaccount={NAMESPACE}:{account}"
    cluster.kubectl(
        "-n", NAMESPACE, "create", "rolebinding", "melaflow-ui", "--role=melaflow", subject
    )


def test_a_ui_that_may_not_read_the_secret_gets_a_remedy_that_works(run_doctor, cluster, deploy_ui):
    deploy_ui()
    for command in re.findall(r"`kubectl (.*?)`", run_doctor()["UI"]):
        assert cluster.kubectl(*command.split()).returncode == 0
    assert MINIO_ORIGIN in wait_until(lambda: run_doctor(status="ok").get("UI"))


@pytest.mark.parametrize("version", ["2.18.0", "custom"])
def test_a_ui_with_an_allowlist_must_list_minio(
    run_doctor, cluster, deploy_ui, kfp_server, version
):
    name, key = "pipeline-install-config", "ALLOWED_ARTIFACT_ENDPOINTS"
    cluster.core.create_namespaced_config_map(NAMESPACE, {"metadata": {"name": name}})
    variable = {"name": key, "valueFrom": {"configMapKeyRef": {"name": name, "key": key}}}
    allow_secret_access(cluster, deploy_ui(env=[variable]))
    wait_until(lambda: not run_doctor())  # 2.17 has no allowlist
    kfp_server.health["tag_name"] = version
    assert f"{key} lacks {MINIO_ORIGIN}" in run_doctor()["UI"]
    allowed = {"data": {key: f"https://other.example, {MINIO_ORIGIN}/"}}
    cluster.core.patch_namespaced_config_map(name, NAMESPACE, allowed)
    assert "UI" in run_doctor(status="ok")


def test_a_multi_user_ui_needs_the_artifact_proxy(run_doctor, cluster, deploy_ui, monkeypatch):
    monkeypatch.setattr(Server, "check_health", lambda _: Health("2.17.0", multi_user=True))
    assert "ARTIFACTS_PROXY_ENABLED" in run_doctor()["UI"]
    account = deploy_ui("ml-pipeline-ui-artifact")
    assert "may not read the Secret" in run_doctor()["UI"]
    allow_secret_access(cluster, account)
    assert "ml-pipeline-ui-artifact" in wait_until(lambda: run_doctor(status="ok").get("UI"))


def test_an_older_multi_user_ui_reads_a_fully_qualified_endpoint_itself(
    run_doctor, cluster, deploy_ui, monkeypatch
):
    monkeypatch.setattr(Server, "check_health", lambda _: Health("2.14.0", multi_user=True))
    allow_secret_access(cluster, "ml-pipeline-ui")
    assert "ARTIFACTS_PROXY_ENABLED" in run_doctor()["UI"]
    providers = cluster.core.read_namespaced_config_map("kfp-launcher", NAMESPACE).data["providers"]
    providers = providers.replace(MINIO_ORIGIN, "http://minio.example:9000")
    cluster.patch_data("kfp-launcher", providers=providers)
    assert "minio.example" in wait_until(lambda: run_doctor(status="ok").get("UI"))


def test_the_ui_check_is_skipped_without_its_prerequisites(run_doctor, cluster, kfp_server):
    assert "no Deployment ml-pipeline-ui" in run_doctor(status="skipped")["UI"]
    cluster.patch_data("kfp-launcher", providers=None)
    assert "Launcher check" in run_doctor(status="skipped")["UI"]
    kfp_server.health = {}
    assert "KFP check" in run_doctor(status="skipped")["UI"]


def test_a_missing_secret_comes_with_the_command_that_makes_it(run_doctor, cluster):
    cluster.core.delete_namespaced_secret("melaflow-minio", NAMESPACE)
    assert "kubectl -n kubeflow create secret generic melaflow-minio" in run_doctor()["Secret"]


def test_a_key_saved_with_its_line_break_is_detected(run_doctor, cluster, minio_server):
    cluster.patch_data("melaflow-minio", MINIO_SECRET_KEY=f"{minio_server.secret_key}\n")
    assert "line break" in run_doctor()["Secret"]


def test_the_secrets_keys_are_tried_and_not_the_users_own(run_doctor, cluster, minio):
    cluster.patch_data("melaflow-minio", MINIO_SECRET_KEY=uuid.uuid4().hex)
    failed = run_doctor()
    assert set(failed) == {"Bucket"}
    assert "SignatureDoesNotMatch" in failed["Bucket"]


def test_a_missing_bucket_is_named(run_doctor, monkeypatch):
    assert "NoSuchBucket" in run_doctor("--store", "s3://absent/store")["Bucket"]
    monkeypatch.setattr(doctor, "PIPELINE_ROOT", "s3://absent/artifacts")
    assert "s3://absent/artifacts" in run_doctor()["Bucket"]


def test_kfps_own_launcher_configuration_is_not_enough(run_doctor, cluster):
    cluster.patch_data("kfp-launcher", providers=None)
    assert "kubectl apply -k" in run_doctor()["Launcher"]


def test_a_launcher_that_points_at_another_minio_is_detected(run_doctor, cluster):
    cluster.patch_data("melaflow", MINIO_ENDPOINT="https://melaflow-minio:9000")
    assert "Make them agree" in run_doctor()["Launcher"]


def test_another_namespace_is_forbidden(run_doctor):
    assert "Forbidden" in run_doctor("--namespace", "default")["Secret"]


def test_a_cluster_that_is_down_is_named(run_doctor, cluster):
    host = f"https://127.0.0.1:{find_free_port()}"
    failed = run_doctor("--kubeconfig", cluster.write_kubeconfig("token", host))
    assert f"Can't reach Kubernetes at {host}" in failed["Nodes"]
