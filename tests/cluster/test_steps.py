"""The compiled pipelines, as a cluster's driver, launcher and scheduler treat them."""

import io
import json
import shutil
from contextlib import closing, nullcontext

import pandas as pd
import pytest

from melaflow.pipelines.builder import Builder
from melaflow.pipelines.placement import CONFIG_MAP, SECRET
from melaflow.sources.synthetic import generate_dataset
from tests.cluster.backend import Backend
from tests.cluster.control_plane import wait_until
from tests.cluster.fake_kfp_server import FakeKfpServer

TINY_SETTINGS = {
    "weights": "none",
    "image_size": 32,
    "batch_size": 16,
    "views": 1,
    "covd_backbones": ["test_resnet", "test_efficientnet"],
    "covd_epochs": 1,
    "unet_size": 32,
    "unet_epochs": 1,
    "resnet_size": 32,
    "resnet_epochs": 1,
    "aoa_evaluations": 4,
}
CPU_STEPS = {"gabor-0", "check", "ingest", "ingest-2", "split", "publish"}
GPU_STEPS = {"unet-0", "ensemble-0", "aoa-gru-0", "covd-0", "covd-1", "blend", "evaluate"}


@pytest.fixture(scope="module")
def bucket(minio_server, tmp_path_factory):
    """Holds the data, of which no copy is left on this disk."""
    name = minio_server.bucket().removeprefix("s3://")
    directory = tmp_path_factory.mktemp("data")
    generate_dataset(directory, lesions=80)
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        minio_server.client.fput_object(name, f"data/{file.relative_to(directory)}", str(file))
    shutil.rmtree(directory)
    return name


@pytest.fixture(scope="module")
def submit(minio_server, bucket, tmp_path_factory):
    """Runs `melaflow submit`, and returns the backend that then ran what it had uploaded."""
    config = {"MINIO_ENDPOINT": minio_server.endpoint, "MELAFLOW_CACHE": f"s3://{bucket}/cache"}
    objects = {SECRET: minio_server.env, CONFIG_MAP: config}

    def run(*arguments, only=None, **settings):
        directory, server = tmp_path_factory.mktemp("pods"), FakeKfpServer()
        locations = {"data": [f"s3://{bucket}/data"], "store": f"s3://{bucket}/store"}
        (directory / "preset.yaml").write_text(json.dumps(TINY_SETTINGS | locations | settings))
        backend = Backend(minio_server.client, bucket, objects, directory, only)

        def run_backend(*_):
            (version,), (run,) = server.stored["pipeline_versions"], server.stored["runs"]
            backend.run(version["yaml"], run["runtime_config"]["parameters"])

        with closing(server), pytest.MonkeyPatch.context() as patch:
            patch.setattr("melaflow.pipelines.cluster.submit.wait_for_run", run_backend)
            preset = ("--preset", directory / "preset.yaml")
            result = server.run_command(
                "submit", "--wait", *preset, *arguments, env=minio_server.env
            )
        assert result.exit_code == 0, result.output
        return backend

    return run


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return tmp_path_factory.mktemp("workflow") / "summary.md"


@pytest.fixture(scope="module")
def first_run(submit, summary):
    gate = {"promote": True, "min_melanomas": 1}
    gate |= {"min_auc": 0, "min_sensitivity": 0, "min_specificity": 0}
    return submit("--name", "first", "--summary", summary, gpus=0, **gate)


@pytest.fixture
def read(minio_server, bucket):
    return lambda key: minio_server.client.get_object(bucket, key).data


def test_each_step_runs_alone_with_nothing_but_minio_between_them(first_run, read):
    assert set(first_run.outputs) == CPU_STEPS | GPU_STEPS
    assert first_run.outputs["publish"]["Output"]["run"] == "first"
    models = json.loads(read("store/runs/first/metrics.json"))["models"]
    assert {"aoa_gru", "covd/test_resnet", "covd/test_efficientnet", "final"} <= set(models)


def test_the_ui_gets_figures_curves_a_summary_and_the_report(first_run, read):
    evaluate = {name: artifact for name, (artifact,) in first_run.outputs["evaluate"].items()}
    final = json.loads(read("store/runs/first/metrics.json"))["models"]["final"]
    assert evaluate["metrics"]["metadata"]["auc"] == pytest.approx(final["auc"], abs=1e-4)
    assert {"confidenceMetrics", "confusionMatrix"} <= set(evaluate["curves"]["metadata"])
    assert b"AUC" in read(evaluate["summary"]["key"])
    (report,) = first_run.outputs["publish"]["report"]
    assert read(report["key"]) == read("store/runs/first/report.html")


def test_the_workflows_summary_has_the_decision_and_no_case(first_run, summary, read):
    text = summary.read_text()
    assert text.startswith("## Run first - promoted")
    assert json.loads(read("store/champion.json"))["run"] == "first"
    assert "AUC" in text
    split = pd.read_parquet(io.BytesIO(read("store/runs/first/split.parquet")))
    assert not [name for name in split["image_id"] if name in text.replace("\\", "")]


def test_the_secret_key_is_in_no_spec_log_or_stored_file(first_run, minio_server, bucket, read):
    secret = minio_server.secret_key
    assert secret not in repr([first_run.spec, first_run.pods, first_run.outputs, first_run.logs])
    for item in minio_server.client.list_objects(bucket, recursive=True):
        assert secret.encode() not in read(item.object_name), item.object_name


def test_the_ablation_runs_the_same_way(submit, read):
    one_trial = {"ablation_losses": ["none"], "ablation_lambdas": [], "ablation_seeds": [0]}
    ablation = submit("--ablation", "--name", "losses", gpus=0, **one_trial)
    (report,) = ablation.outputs["publish-ablation"]["report"]
    assert read(report["key"]) == read("store/ablations/losses/ablation.html")


@pytest.mark.parametrize(
    ("method", "steps"),
    [("covd", {"covd-0", "covd-1"}), ("iaoedtt", {"gabor-0", "unet-0", "ensemble-0", "aoa-gru-0"})],
)
def test_a_disabled_method_starts_no_pod(submit, method, steps):
    common = {"check", "ingest", "ingest-2", "split", "blend", "evaluate", "publish"}
    assert set(submit(only={"check"}, methods=[method]).pods) == common | steps


def test_a_run_with_a_disabled_method_is_published(submit, read):
    submit("--name", "one-method", gpus=0, methods=["covd"], covd_backbones=["test_resnet"])
    models = json.loads(read("store/runs/one-method/metrics.json"))["models"]
    assert set(models) == {"covd", "final"}


def test_a_disabled_method_needs_the_outer_loop(submit, monkeypatch):
    monkeypatch.setattr(Builder, "allow_empty_loops", nullcontext)
    with pytest.raises(AssertionError, match="empty loop"):
        submit(only={"check"}, methods=["covd"])


@pytest.fixture
def schedule(kubernetes, request):
    """Creates a run's pods, and returns the node that the scheduler chose for each."""

    def schedule_pods(pods):
        namespace = f"pods-{abs(hash(request.node.name))}"
        kubernetes.core.create_namespace({"metadata": {"name": namespace}})
        for name, spec in pods.items():
            kubernetes.core.create_namespaced_pod(
                namespace, {"metadata": {"name": name}, "spec": spec}
            )

        waiting = []

        def get_assigned_nodes():
            listed = kubernetes.core.list_namespaced_pod(namespace).items
            nodes = {pod.metadata.name: pod.spec.node_name for pod in listed}
            waiting[:] = [pod.status.conditions for pod in listed if not pod.spec.node_name]
            return not waiting and nodes

        nodes = wait_until(get_assigned_nodes, waiting)
        kubernetes.core.delete_collection_namespaced_pod(namespace, grace_period_seconds=0)
        return nodes

    return schedule_pods


def test_networks_get_a_chosen_gpu_node_each_and_other_steps_stay_off_them(
    submit, kubernetes, schedule
):
    kubernetes.add_node("cpu", labels={"pool": "fast"})
    kubernetes.add_node("gpu-of-another-pool", gpus=16, taints=["nvidia.com/gpu"])
    gpu_nodes = {f"gpu-{number}" for number in range(len(GPU_STEPS))}
    for name in gpu_nodes:
        kubernetes.add_node(name, gpus=1, labels={"pool": "fast"}, taints=["nvidia.com/gpu"])

    run = submit(only={"check"}, node_selector={"pool": "fast"})
    nodes = schedule(run.pods)
    assert {nodes[step] for step in GPU_STEPS} == gpu_nodes
    assert {nodes[step] for step in CPU_STEPS} == {"cpu"}


def test_with_no_gpus_every_step_fits_a_cpu_cluster(first_run, kubernetes, schedule):
    kubernetes.add_node("cpu")
    assert schedule(first_run.pods) == dict.fromkeys(CPU_STEPS | GPU_STEPS, "cpu")


def test_steps_that_train_are_retried_however_long_they_have_run(first_run):
    spec = first_run.spec
    loops = [component["dag"] for component in spec["components"].values() if "dag" in component]
    tasks = {name: task for loop in loops for name, task in loop["tasks"].items()}
    for step in ("unet", "ensemble", "aoa-gru", "covd"):
        policy = tasks[step]["retryPolicy"]
        assert policy["maxRetryCount"] > 0
        assert int(policy["backoffMaxDuration"].removesuffix("s")) > 24 * 3600


def test_the_spec_has_no_field_that_an_older_backend_refuses(first_run):
    assert "'optional'" not in repr(first_run.kubernetes)
    assert "'policy'" not in repr(first_run.spec)
