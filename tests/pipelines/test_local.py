"""Whole runs of the real command. They are slow, so most start from the cache of one."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from melaflow.components.runtime import TITLES
from tests.pipelines.workspace import BACKBONE, COMMAND, Workspace, read_until_step, wait_for_exit

IAOEDTT = ["gabor", "unet", "ensemble", "aoa-gru"]


def read_json(file):
    return json.loads(file.read_bytes())


def read_first_outputs(workspace, step):
    """The artifacts of the first run's `step`, by name."""
    outputs = read_json(
        min(workspace.cache.glob("steps/melaflow-*")) / step / "executor_output.json"
    )
    return {name: listed["artifacts"][0] for name, listed in outputs["artifacts"].items()}


def test_a_run_shows_its_steps_then_a_table_and_the_report_and_nothing_of_kfp(first_run):
    workspace, output = first_run
    assert output.executed_steps == [step for step in TITLES if step != "fine-tune"]
    assert not re.search(r"(?i)executor|INFO|SUCCESS|warning|\x1b", output.stderr + output.stdout)
    assert re.search(r"^final +\d\.\d{3}", output.stdout, re.MULTILINE)
    report = Path(output.stdout.splitlines()[-1].removeprefix("Report: "))
    assert report == workspace.directory / "melaflow-store/runs/first/report.html"
    assert report.is_file()


def test_a_run_records_its_models_settings_versions_and_times(first_run):
    workspace, _ = first_run
    run = workspace.directory / "melaflow-store/runs/first"
    metrics, parameters = read_json(run / "metrics.json"), read_json(run / "parameters.json")
    models = {"resnet50", "elasticnet", "ensemble", "aoa_gru", "covd", "final"}
    assert metrics["models"].keys() == models
    assert metrics["external"]["images"] >= 20
    assert read_json(workspace.directory / "melaflow-store/champion.json")["run"] == "first"
    assert parameters["settings"]["data"] == [str(workspace.directory / "data")]
    assert type(parameters["settings"]["image_size"]) is int
    assert {"python", "torch", "code"} < parameters["versions"].keys()
    timed = set(TITLES) - {"covd", "fine-tune", "publish"} | {f"covd/{BACKBONE}"}
    assert parameters["step_seconds"].keys() == timed


def test_the_ui_gets_metrics_curves_markdown_and_the_report(first_run):
    workspace, _ = first_run
    run = workspace.directory / "melaflow-store/runs/first"
    metrics, logged = read_json(run / "metrics.json"), read_first_outputs(workspace, "evaluate")
    auc = metrics["models"]["final"]["auc"]
    assert logged["metrics"]["metadata"]["auc"] == pytest.approx(auc, abs=1e-4)
    curves = logged["curves"]["metadata"]
    points = [
        (point["falsePositiveRate"], point["recall"]) for point in curves["confidenceMetrics"]
    ]
    assert (min(points), max(points)) == ((0, 0), (1, 1))
    assert sum(sum(row["row"]) for row in curves["confusionMatrix"]["rows"]) == metrics["images"]
    assert "final" in Path(logged["summary"]["uri"]).read_text()
    page = Path(read_first_outputs(workspace, "publish")["report"]["uri"])
    assert page.read_bytes() == (run / "report.html").read_bytes()


def test_what_the_training_steps_receive_holds_train_rows_only(first_run):
    workspace, _ = first_run
    split = pd.read_parquet(workspace.directory / "melaflow-store/runs/first/split.parquet")
    outputs = read_first_outputs(workspace, "split")
    for role in ("train", "validation", "test"):
        table = pd.read_parquet(Path(outputs[role]["uri"]) / "table.parquet")
        assert set(table["image_id"]) == set(split["image_id"][split["split"] == role])
        assert len(np.load(Path(outputs[role]["uri"]) / "pixels.npy")) == len(table) > 0
    assert split.groupby("group")["split"].nunique().max() == 1


def test_predict_on_the_raw_test_files_gives_the_stored_probabilities(first_run):
    workspace, _ = first_run
    stored = pd.read_parquet(workspace.directory / "melaflow-store/runs/first/predictions.parquet")
    stored = stored[stored["model"] == "final"].set_index("image_id").sort_index(ascending=False)
    files = [f"data/images/{image_id}.jpg" for image_id in stored.index]
    wait_for_exit(workspace.start("predict", *files, "--model", "first", "--out", "scores.csv"))
    scores = pd.read_csv(workspace.directory / "scores.csv").set_index("image_id").loc[stored.index]
    assert stored["probability"].std() > 1e-3
    np.testing.assert_allclose(scores["probability"], stored["probability"], atol=1e-5)
    assert scores["flagged"].tolist() == stored["flagged"].tolist()


@pytest.mark.slow
def test_an_unchanged_run_from_another_directory_trains_nothing(first_run, tmp_path):
    workspace, _ = first_run
    arguments = [
        "--data",
        workspace.directory / "data",
        "--preset",
        workspace.directory / "tiny.yaml",
    ]
    external = f"external_data={workspace.directory / 'external'}"
    output = wait_for_exit(
        Workspace(tmp_path, workspace.env).start("run", *arguments, "-p", external)
    )
    assert output.executed_steps == ["check", "publish"]
    [repeated] = (tmp_path / "melaflow-store").glob("runs/*/metrics.json")
    assert read_json(repeated) == read_json(
        workspace.directory / "melaflow-store/runs/first/metrics.json"
    )


@pytest.mark.slow
def test_two_concurrent_runs_each_rerun_only_what_they_changed(first_run):
    workspace, _ = first_run
    other_loss = workspace.start_run("--name", "triplet", "-p", "covd_loss=triplet")
    one_method = workspace.start_run("--name", "alone", "-p", "methods=iaoedtt")
    other_loss, one_method = wait_for_exit(other_loss), wait_for_exit(one_method)
    assert other_loss.cached_steps == one_method.cached_steps == ["ingest", "split", *IAOEDTT]
    assert other_loss.executed_steps == ["check", "covd", "blend", "evaluate", "publish"]
    assert one_method.executed_steps == ["check", "blend", "evaluate", "publish"]

    def read_probabilities(run):
        table = pd.read_parquet(
            workspace.directory / f"melaflow-store/runs/{run}/predictions.parquet"
        )
        return table.pivot(index="image_id", columns="model", values="probability")

    first, triplet, alone = map(read_probabilities, ["first", "triplet", "alone"])
    assert "covd" not in alone
    assert first["aoa_gru"].equals(triplet["aoa_gru"])
    assert first["aoa_gru"].equals(alone["aoa_gru"])


@pytest.mark.slow
@pytest.mark.xdist_group("own-workspace")
def test_a_changed_label_image_or_code_and_an_emptied_output_invalidate_the_cache(tmp_path):
    workspace = Workspace.create(tmp_path)
    workspace.copy_package()

    def list_cached_steps():
        return workspace.run_until_step("gabor").cached_steps

    def edit_file(file, change):
        """Preserves the file's mtime, on which a cache might rely."""
        status = (tmp_path / file).stat()
        (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
        os.utime(tmp_path / file, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert list_cached_steps() == []
    assert list_cached_steps() == ["ingest", "split"]
    for file in workspace.cache.glob("steps/*/split/train/*"):
        file.unlink()
    assert list_cached_steps() == ["ingest"]
    edit_file("data/metadata.csv", lambda table: table.replace(b",bkl,", b",bcc,", 1))
    assert list_cached_steps() == []
    edit_file("data/images/SYN0_000001_0.jpg", lambda jpeg: jpeg[:-9] + b"\1" + jpeg[-8:])
    output = workspace.run_until_step("gabor")
    assert output.cached_steps == []
    reused_count, image_count = re.findall(r"Reused (\d+) of (\d+) images", output.stderr)[0]
    assert int(reused_count) == int(image_count) - 1
    edit_file("code/melaflow/training/__init__.py", lambda code: code + b"CHANGED = True\n")
    assert list_cached_steps() == []

    # Changed while ingest runs, and changed back: that output may come from either version.
    edit_file("code/melaflow/training/__init__.py", lambda code: code + b"AGAIN = True\n")
    with workspace.start_run() as process:
        read_until_step(process, "ingest")
        edit_file("code/melaflow/training/__init__.py", lambda code: code + b"#")
        assert "code changed during this run" in read_until_step(process, "gabor").stderr
        process.kill()
    edit_file("code/melaflow/training/__init__.py", lambda code: code[:-1])
    assert list_cached_steps() == []


def test_a_name_in_use_is_refused_by_the_first_step_in_one_message(first_run):
    workspace, _ = first_run
    output = wait_for_exit(workspace.start_run("--name", "first"), status=1)
    assert output.stdout == ""
    assert output.stderr.splitlines()[0] == TITLES["check"]
    assert output.stderr.splitlines()[-1].startswith("The run name 'first' is in use")
    assert (output.executed_steps, output.cached_steps) == (["check"], [])


@pytest.mark.slow
@pytest.mark.xdist_group("own-workspace")
def test_a_full_disk_gives_a_clear_message_and_no_store(tmp_path):
    workspace = Workspace.create(tmp_path)
    workspace.cache.mkdir()
    # A file system of 2 MB that only this command sees. The ingested images need 17 MB.
    unshare = ["unshare", "-rm", "sh", "-ec", 'mount -t tmpfs -o size=2m none melaflow; "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], cwd=tmp_path).returncode:
        pytest.skip("this system allows no private mounts")
    run = [COMMAND, "run", "--data", "data", "--preset", "tiny.yaml", "-p", "image_size=224"]
    result = subprocess.run(
        [*unshare, "env", f"MELAFLOW_CACHE={workspace.cache}", *run],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("The disk is full.")
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "melaflow-store").exists()


@pytest.mark.slow
def test_the_ablation_shares_ingest_and_split_and_compares_its_trials(first_run):
    workspace, _ = first_run
    trials = ["ablation_losses=none,covd_triplet", "ablation_lambdas=", "ablation_seeds=1"]
    arguments = ["--data", "data", "--preset", "tiny.yaml", "--name", "losses"]
    output = wait_for_exit(workspace.start("ablate", *arguments, *(f"-p{each}" for each in trials)))
    assert output.cached_steps == ["ingest", "split"]
    assert output.executed_steps == ["check", *["covd", "blend", "evaluate"] * 2, "publish"]
    directory = workspace.directory / "melaflow-store/ablations/losses"
    arms = read_json(directory / "ablation.json")["arms"]
    assert [arm["loss"] for arm in arms] == ["none", "covd_triplet"]
    assert "Table 1" in output.stdout
    assert "Paired differences" in output.stdout
    assert output.stdout.splitlines()[-1] == f"Report: {directory / 'ablation.html'}"
    refused = wait_for_exit(workspace.start("ablate", *arguments), status=1)
    assert "already has an ablation 'losses'" in refused.stderr
