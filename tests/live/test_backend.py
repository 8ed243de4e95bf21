"""Acceptance tests of a live KFP backend. `make test-cluster` runs them, and nothing else does."""

import json
import os
import shutil
import time
import uuid

import pytest

from melaflow.registry.runs import list_runs
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from tests.live.cluster import Cluster, get_main_container, wait_until

LESION_COUNT = 120
ALL_STEPS = {"check", "ingest", "split", "run_method_step", "blend", "evaluate", "publish"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    required = ("KF_PIPELINES_ENDPOINT", "MELAFLOW_IMAGE", "MINIO_ENDPOINT")
    if missing := [name for name in required if not os.environ.get(name)]:
        pytest.exit(f"Set {', '.join(missing)}, as in docs/cluster.md.", 2)
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def seed():
    """New images for each session, so that nothing is cached from an earlier one."""
    return uuid.uuid4().int % 10**6


@pytest.fixture(scope="module")
def directory(seed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "clinic"
    generate_dataset(directory, lesions=LESION_COUNT, seed=seed)
    return directory


@pytest.fixture(scope="module")
def data(cluster, directory):
    return cluster.push_data(directory, "data/clinic")


@pytest.fixture(scope="module")
def first_run(cluster, data):
    run_id = cluster.submit_run(data, "--name", "first")
    cluster.wait_for_success(run_id)
    return run_id


def test_doctor_passes(cluster):
    assert "FAILED" not in cluster.run_command("doctor", *cluster.settings)


def test_a_run_with_one_method_starts_only_its_steps_and_is_published(cluster, first_run):
    steps = cluster.list_steps(first_run)
    assert (set(steps), steps.count("run_method_step")) == (ALL_STEPS, 1)
    metrics = json.loads(open_store(cluster.location).read("store/runs/first/metrics.json"))
    assert set(metrics["models"]) == {"covd", "final"}


def test_an_unchanged_run_is_served_from_the_cache(cluster, data, first_run):
    run_id = cluster.submit_run(data, "--name", "second")
    cluster.wait_for_success(run_id)
    assert cluster.list_steps(run_id) == ["check", "publish"]


def test_each_fold_trains_in_a_pod_of_its_own(cluster, data):
    run_id = cluster.submit_run(data, "--name", "folded", "-p", "folds=2")
    cluster.wait_for_success(run_id)
    assert cluster.list_steps(run_id).count("run_method_step") == 2
    metrics = json.loads(open_store(cluster.location).read("store/runs/folded/metrics.json"))
    assert metrics["cross_validation"]["groups"] == LESION_COUNT


def test_a_run_is_adapted_and_a_new_target_trains_nothing(cluster, seed, first_run, tmp_path):
    generate_dataset(tmp_path / "other", lesions=LESION_COUNT, seed=seed + 1)
    data = cluster.push_data(tmp_path / "other", "data/other")
    options = ["--model", "first", "-p", "adapt_epochs=1"]
    cluster.wait_for_success(cluster.submit_run(data, *options, "--name", "adapted"))
    metrics = json.loads(open_store(cluster.location).read("store/runs/adapted/metrics.json"))
    assert (metrics["adaptation"]["parent"], metrics["groups"]) == ("first", LESION_COUNT)
    run_id = cluster.submit_run(data, *options, "-p", "target_sensitivity=0.8")
    cluster.wait_for_success(run_id)
    steps = ["check_adaptation", "blend_adaptation", "evaluate_adaptation", "publish"]
    assert cluster.list_steps(run_id) == steps


def test_one_changed_label_is_not_served_from_the_cache(
    cluster, data, directory, first_run, tmp_path
):
    changed = shutil.copytree(directory, tmp_path / "clinic")
    header, *rows = (changed / "metadata.csv").read_text().splitlines()
    lesions = [row.split(",")[1] for row in rows]
    index = next(
        i for i, row in enumerate(rows) if ",nv," in row and lesions.count(lesions[i]) == 1
    )
    rows[index] = rows[index].replace(",nv,", ",mel,")
    (changed / "metadata.csv").write_text("\n".join([header, *rows]))
    try:
        run_id = cluster.submit_run(cluster.push_data(changed, "data/clinic"))
        cluster.wait_for_training_pod(run_id)
        cluster.kfp.terminate_run(run_id)
    finally:
        cluster.push_data(directory, "data/clinic")
    assert {"ingest", "split", "run_method_step"} <= set(cluster.list_steps(run_id))


def test_bad_data_fails_once_with_its_cause_in_the_log(cluster, directory, tmp_path):
    bad = shutil.copytree(directory, tmp_path / "clinic")
    table = bad / "metadata.csv"
    table.write_text(table.read_text().replace(",nv,", ",unheard-of,"))
    run_id = cluster.submit_run(cluster.push_data(bad, "bad/clinic"))
    assert wait_until(lambda: cluster.get_final_state(run_id)) == "FAILED"
    [(step, pod)] = cluster.list_step_pods(run_id)
    assert step == "check"
    assert "unheard-of" in cluster.read_log(pod)


def test_only_a_training_pod_carries_the_gpu_request_selector_and_tolerations(
    cluster, data, first_run
):
    """No node has this label, so the pod occupies no GPU."""
    selector, toleration = {"pool": cluster.name}, {"key": cluster.name, "operator": "Exists"}
    cluster.settings, original = [], cluster.settings
    try:
        placement = [
            f"node_selector={json.dumps(selector)}",
            f"tolerations=[{json.dumps(toleration)}]",
        ]
        run_id = cluster.submit_run(data, "-pcovd_epochs=5", *(f"-p{each}" for each in placement))
    finally:
        cluster.settings = original
    pod = cluster.wait_for_training_pod(run_id)
    check = cluster.list_step_pods(run_id)[0][1]
    cluster.kfp.terminate_run(run_id)
    assert get_main_container(pod).resources.limits["nvidia.com/gpu"] == "1"
    assert pod.spec.node_selector == selector
    assert cluster.name in [each.key for each in pod.spec.tolerations]
    assert "nvidia.com/gpu" not in get_main_container(check).resources.limits
    assert not check.spec.node_selector


def test_a_partly_cached_ablation_succeeds(cluster, data):
    def run_ablation(seeds):
        trials = ["-pablation_losses=none", "-pablation_lambdas=", f"-pablation_seeds={seeds}"]
        run_id = cluster.submit_run(data, "--ablation", *trials)
        cluster.wait_for_success(run_id)
        return cluster.list_steps(run_id)

    run_ablation("1")
    # The new trial is first, which is the order that KFP's launcher mishandles.
    assert run_ablation("0,1").count("run_method_step") == 1


def test_a_schedule_promotes_a_champion_and_then_judges_a_challenger(
    cluster, directory, seed, tmp_path
):
    data = cluster.push_data(directory, "growing/clinic")
    store = open_store(f"{cluster.location}/scheduled")
    generate_dataset(tmp_path / "clinic", lesions=LESION_COUNT + 40, seed=seed)
    options = ["--name", cluster.name, "--cron", "* * * * *"]
    schedule_id = cluster.start("schedule", data, "scheduled", *options)

    def list_run_ids():
        query = {"key": "recurring_run_id", "operation": "EQUALS", "stringValue": schedule_id}
        listed = cluster.kfp.list_runs(
            filter=json.dumps({"predicates": [query]}), namespace=cluster.namespace
        )
        return [run.run_id for run in sorted(listed.runs or [], key=lambda run: run.created_at)]

    try:
        (first_id,) = wait_until(list_run_ids)
        wait_until(lambda: set(cluster.list_steps(first_id)) - {"check", "ingest"})
        cluster.push_data(tmp_path / "clinic", "growing/clinic")
        second_id = wait_until(lambda: list_run_ids()[1:])[0]
    finally:
        cluster.run_command("schedule", "--remove", "--name", cluster.name)
    cluster.wait_for_success(first_id)
    cluster.wait_for_success(second_id)
    first, second = list_runs(store)
    assert first.manifest.decision.verdict == "promoted"
    assert second.manifest.decision.champion == first.name
    assert len(second.read_table("split.parquet")) > len(first.read_table("split.parquet"))


def test_training_resumes_after_its_pod_is_deleted(cluster, data):
    """With RESTART_MINIO=1, melaflow-minio is also stopped for a minute during training."""
    cache = open_store("s3://melaflow/cache")
    earlier = set(cache.list("checkpoints"))
    # On a CPU, since a GPU would finish before its first checkpoint.
    settings = ["-pgpus=0", "-pcovd_backbones=resnet18.a1_in1k", "-pcovd_epochs=200"]
    run_id = cluster.submit_run(data, *settings)
    pod = cluster.wait_for_training_pod(run_id)
    wait_until(lambda: set(cache.list("checkpoints")) - earlier)
    cluster.core.delete_namespaced_pod(pod.metadata.name, cluster.namespace)

    def find_resumed_pod():
        assert not cluster.get_final_state(run_id), "the deleted pod was not retried"
        for step, each in cluster.list_step_pods(run_id):
            is_new = step == "run_method_step" and each.metadata.name != pod.metadata.name
            if is_new and each.status.phase == "Running" and "resumes" in cluster.read_log(each):
                return each
        return None

    resumed = wait_until(find_resumed_pod)
    if os.environ.get("RESTART_MINIO") == "1":
        try:
            cluster.scale_minio(0)
            time.sleep(60)
        finally:
            cluster.scale_minio(1)
    cluster.wait_for_success(run_id)
    pods = [each for step, each in cluster.list_step_pods(run_id) if step == "run_method_step"]
    assert pods[-1].metadata.name == resumed.metadata.name
