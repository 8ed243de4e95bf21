"""A run with folds, and its adaptation, through the local runner."""

import json

import pytest

import melaflow
from melaflow.sources.synthetic import generate_dataset
from tests.pipelines.workspace import Workspace, wait_for_exit


@pytest.mark.slow
@pytest.mark.xdist_group("own-workspace")
def test_a_folded_run_is_adapted_and_a_new_target_trains_nothing(tmp_path, monkeypatch):
    workspace = Workspace.create(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MELAFLOW_CACHE", str(workspace.cache))
    parent = melaflow.run(
        tmp_path / "data", preset="tiny.yaml", methods="covd", covd_backbones="test_resnet", folds=2
    )
    assert parent.metrics.cross_validation.groups == 80

    generate_dataset(tmp_path / "clinic", lesions=60, seed=1)
    adapted = melaflow.adapt("clinic", model=parent.run, adapt_epochs=1)
    assert (adapted.metrics.adaptation.parent, adapted.metrics.groups) == (parent.run, 60)

    options = ["--model", parent.run, "--data", "clinic", "--name", "lower", "-p", "adapt_epochs=1"]
    output = wait_for_exit(workspace.start("adapt", *options, "-p", "target_sensitivity=0.7"))
    assert output.cached_steps == ["ingest", "split", "fine-tune"]
    assert f"Before, {parent.run} caught" in output.stdout
    metrics = json.loads((tmp_path / "melaflow-store/runs/lower/metrics.json").read_bytes())
    points = {p.target_sensitivity: p.threshold for p in adapted.metrics.model.operating_points}
    assert metrics["models"]["final"]["threshold"] == points[0.7] > adapted.metrics.final.threshold
