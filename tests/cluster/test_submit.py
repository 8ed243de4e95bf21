"""What the real kfp.Client sends for `melaflow submit` and `schedule`."""

import re
import uuid

import pytest
import yaml

from melaflow.pipelines.cluster import submit
from melaflow.pipelines.placement import PIPELINE_ROOT
from tests.cluster.fake_kfp_server import IMAGE
from tests.minio_server import find_free_port


@pytest.fixture(autouse=True)
def _disable_poll_interval(monkeypatch):
    monkeypatch.setattr(submit, "POLL_SECONDS", 0)


def test_submit_uploads_a_version_and_starts_it_with_the_settings(kfp_server):
    result = kfp_server.run_command(
        "submit", "--data", "s3://b/images", "--name", "one", "-p", "gpus=0", "-p", "seed=3"
    )
    stored = kfp_server.stored
    (version,), (run,) = stored["pipeline_versions"], stored["runs"]
    assert result.stdout == f"{kfp_server.host}/#/runs/details/{run['run_id']}\n"
    assert run["pipeline_version_reference"] == {
        "pipeline_id": stored["pipelines"][0]["pipeline_id"],
        "pipeline_version_id": version["pipeline_version_id"],
    }
    sent = run["runtime_config"]["parameters"]
    expected = {"data": ["s3://b/images"], "run_name": "one", "gpus": "0", "seed": 3}
    assert expected.items() <= sent.items()
    assert sent["promote"] is False

    spec, _ = yaml.load_all(version["yaml"], yaml.CSafeLoader)
    form = spec["root"]["inputDefinitions"]["parameters"]
    assert {name: each["defaultValue"] for name, each in form.items()} == sent | {"run_name": ""}
    executors = spec["deploymentSpec"]["executors"].values()
    assert {each["container"]["image"] for each in executors} == {IMAGE}


@pytest.mark.parametrize(("command", "kind"), [("submit", "runs"), ("schedule", "recurringruns")])
def test_the_request_names_the_pipeline_root(kfp_server, command, kind):
    kfp_server.run_command(command)
    (run,) = kfp_server.stored[kind]
    assert run["runtime_config"]["pipeline_root"] == PIPELINE_ROOT


def test_a_version_is_uploaded_once_and_a_changed_one_beside_it(kfp_server):
    assert "/#/pipelines/details/" in kfp_server.run_command("submit", "--upload-only").stdout
    assert not kfp_server.stored["runs"]
    kfp_server.run_command("submit")
    kfp_server.run_command("submit", "--image", IMAGE.replace("0", "1"))
    counts = {kind: len(items) for kind, items in kfp_server.stored.items()}
    assert counts == {"pipelines": 1, "pipeline_versions": 2, "experiments": 1, "runs": 2}


def test_the_token_and_namespace_go_with_every_request(kfp_server):
    kfp_server.token, kfp_server.health["multi_user"] = "the-token", True
    env = {"KF_PIPELINES_TOKEN": "the-token\n"}
    assert "--namespace" in kfp_server.run_command("submit", env=env).stderr

    result = kfp_server.run_command("submit", "--wait", "--namespace", "clinic", env=env)
    assert result.exit_code == 0, result.output
    for kind in ("pipelines", "experiments", "runs"):
        assert kfp_server.stored[kind][0]["namespace"] == "clinic"

    denied = kfp_server.run_command("submit", env={"KF_PIPELINES_TOKEN": "expired-token"})
    assert (denied.exit_code, "denied access" in denied.stderr) == (1, True)
    assert "expired-token" not in denied.output


@pytest.mark.parametrize(("end", "status"), [("SUCCEEDED", 0), ("FAILED", 1), ("CANCELED", 1)])
def test_wait_retries_a_transient_error_and_exits_as_the_run_did(kfp_server, end, status):
    kfp_server.states = [None, "PENDING", "RUNNING", 503, "RUNNING", end]
    result = kfp_server.run_command("submit", "--wait")
    assert result.exit_code == status
    assert result.stderr.count("running") == 1
    assert end.lower() in result.stderr


@pytest.mark.parametrize("reply", [None, "RUNTIME_STATE_UNSPECIFIED", lambda: {}, lambda: None])
def test_a_reply_without_a_state_keeps_the_previous_state(kfp_server, reply):
    kfp_server.states = [reply, "RUNNING", reply, "SUCCEEDED"]
    result = kfp_server.run_command("submit", "--wait")
    assert result.exit_code == 0
    assert re.findall(r"Run state: (\w+)", result.stderr) == ["pending", "running", "succeeded"]


def test_a_reply_with_an_error_instead_of_a_state_ends_the_wait(kfp_server, monkeypatch):
    monkeypatch.setattr(submit, "POLL_TIMEOUT_SECONDS", 0)
    kfp_server.states = [lambda: {"error": {"message": "invalid runtime config"}}]
    result = kfp_server.run_command("submit", "--wait")
    assert (result.exit_code, "invalid runtime config" in result.stderr) == (1, True)


def test_a_token_file_is_read_for_every_request(kfp_server, tmp_path, monkeypatch):
    monkeypatch.setattr(submit, "POLL_TIMEOUT_SECONDS", 0)  # so that one denial fails
    file = tmp_path / "token"

    def renew_token():
        kfp_server.token = uuid.uuid4().hex
        file.write_text(f"{kfp_server.token}\n")
        return {"state": "RUNNING"}

    renew_token()
    kfp_server.states = [renew_token, renew_token, "SUCCEEDED"]
    env = {"KF_PIPELINES_SA_TOKEN_PATH": str(file)}
    result = kfp_server.run_command("submit", "--wait", env=env)
    assert result.exit_code == 0, result.output
    assert kfp_server.run_command("schedule", "--token-file", file).exit_code == 0

    file.write_text("expired-token")
    denied = kfp_server.run_command("submit", env=env)
    assert f"--token-file {file} must contain an unexpired" in denied.stderr
    assert "expired-token" not in denied.output
    assert kfp_server.run_command("submit", "--token", kfp_server.token, env=env).exit_code == 0


def test_wait_retries_while_the_token_file_is_being_rewritten(kfp_server, tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text("token")

    def truncate_token():
        file.write_text("")
        return {"state": "RUNNING"}

    def sleep(_):
        sleeps.append(file.read_text())
        if sleeps.count("") == 2:  # the poll interval, then the retry's
            file.write_text("token")

    sleeps = []
    monkeypatch.setattr("time.sleep", sleep)
    kfp_server.states = [truncate_token, "SUCCEEDED"]
    assert kfp_server.run_command("submit", "--wait", "--token-file", file).exit_code == 0
    assert sleeps.count("") == 2


@pytest.mark.parametrize("content", [None, b"", b"secret\nlines", b"\xffsecret"])
def test_an_unusable_token_file_is_refused_before_any_request(kfp_server, tmp_path, content):
    file = tmp_path / "token"
    if content is not None:
        file.write_bytes(content)
    result = kfp_server.run_command("submit", "--token-file", file)
    assert (result.exit_code, kfp_server.requests) == (1, [])
    assert f"--token-file {file}" in result.stderr
    assert "secret" not in result.stderr.replace(str(file), "")


@pytest.mark.parametrize(("command", "kind"), [("submit", "runs"), ("schedule", "recurringruns")])
def test_the_store_comes_from_an_option_the_environment_or_the_preset(
    kfp_server, tmp_path, command, kind
):
    (tmp_path / "own.yaml").write_text("store: s3://b/preset")

    def get_store(variable, *arguments):
        preset, env = ("--preset", tmp_path / "own.yaml"), {"MELAFLOW_STORE": variable}
        result = kfp_server.run_command(command, *preset, *arguments, env=env)
        assert result.exit_code == 0, result.output
        store = kfp_server.stored[kind][-1]["runtime_config"]["parameters"]["store"]
        return store, "Ignoring MELAFLOW_STORE" in result.stderr

    assert get_store("") == ("s3://b/preset", False)
    assert get_store("s3://b/variable") == ("s3://b/variable", False)
    assert get_store("s3://b/variable", "--store", "s3://b/option") == ("s3://b/option", False)
    assert get_store("directory") == ("s3://b/preset", True)


def test_wait_times_out_on_an_unavailable_server(kfp_server, monkeypatch):
    monkeypatch.setattr(submit, "POLL_TIMEOUT_SECONDS", 0)
    kfp_server.states = [503]
    result = kfp_server.run_command("submit", "--wait")
    assert (result.exit_code, "may still be running" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["submit", "--image", "melaflow:latest"], "name it by digest"),
        (["submit", "--data", "images"], "melaflow push"),
        (["submit", "--store", "runs"], "store='runs'"),
        (["submit", "-p", f"label_map={'x=mel,' * 2000}"], "10,000 bytes"),
        (["submit", "-p", "covd_epoch=3"], "covd_epochs"),
        (["submit", "--upload-only", "--wait"], "no run to wait for"),
        (["submit", "--host", ""], "--host must be"),
        (["schedule", "--cron", "0 0 3 * * 1"], "not five fields"),
        (["schedule", "-p", "run_name=one"], "name of its own"),
        (["schedule", "--preset", "paper-covd"], "split_by=group"),
    ],
)
def test_what_cannot_work_on_a_cluster_is_refused_before_any_request(kfp_server, arguments, cause):
    result = kfp_server.run_command(*arguments)
    assert (result.exit_code, kfp_server.requests) == (1, [])
    assert cause in result.stderr


def test_a_summary_that_could_not_be_made_is_refused_before_training(kfp_server, tmp_path):
    result = kfp_server.run_command("submit", "--summary", tmp_path / "summary.md")
    assert ("MINIO_ENDPOINT" in result.stderr, kfp_server.requests) == (True, [])


def test_a_wrong_address_is_named(kfp_server):
    closed = f"http://127.0.0.1:{find_free_port()}"
    assert (
        f"doesn't respond at {closed}" in kfp_server.run_command("submit", "--host", closed).stderr
    )
    wrong_path = kfp_server.run_command("submit", "--host", f"{kfp_server.host}/jupyter")
    assert "No KFP 2 API" in wrong_path.stderr


def test_schedule_retrains_with_promotion_and_changes_nothing_when_repeated(kfp_server):
    first = kfp_server.run_command("schedule", "--cron", "0 3 * * 7")
    (recurring,) = kfp_server.stored["recurringruns"]
    assert recurring["trigger"]["cron_schedule"]["cron"] == "0 0 3 * * 0"
    assert (recurring["no_catchup"], int(recurring["max_concurrency"])) == (True, 1)
    assert recurring["runtime_config"]["parameters"]["promote"] is True

    kfp_server.requests.clear()
    assert kfp_server.run_command("schedule", "--cron", "0 3 * * 7").stdout == first.stdout
    assert {method for method, _ in kfp_server.requests} == {"GET"}


@pytest.mark.parametrize("change", [("--remove",), ("--cron", "@daily")])
def test_removing_or_replacing_a_schedule_keeps_its_run_in_progress(kfp_server, change):
    kfp_server.run_command("schedule")
    (recurring,) = kfp_server.stored["recurringruns"]
    run = {"run_id": "in-progress", "recurring_run_id": recurring["recurring_run_id"]}
    kfp_server.stored["runs"].append(run)
    kfp_server.run_command("schedule", *change)
    assert recurring not in kfp_server.stored["recurringruns"]
    assert kfp_server.stored["runs"] == [run]


def test_a_schedule_is_replaced_by_name_and_survives_a_failed_replacement(kfp_server):
    def list_schedules():
        return {
            each["display_name"]: each["trigger"]["cron_schedule"]["cron"]
            for each in kfp_server.stored["recurringruns"]
        }

    kfp_server.run_command("schedule", "--name", "other", "-p", "promote=false")
    assert not kfp_server.stored["recurringruns"][0]["runtime_config"]["parameters"]["promote"]
    kfp_server.run_command("schedule", "--name", "ours")
    kfp_server.failing_request = ("POST", "recurringruns")
    failed = kfp_server.run_command("schedule", "--name", "ours", "--cron", "@daily")
    assert "the quota is used up" in failed.stderr
    assert list_schedules() == {"other": "0 0 3 * * 1", "ours": "0 0 3 * * 1"}

    kfp_server.failing_request = None
    kfp_server.run_command("schedule", "--name", "ours", "--cron", "@daily")
    assert len(kfp_server.stored["recurringruns"]) == 2
    assert list_schedules()["ours"] == "0 0 0 * * *"
    kfp_server.run_command("schedule", "--name", "ours", "--remove")
    assert set(list_schedules()) == {"other"}
