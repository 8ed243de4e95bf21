import json
import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import melaflow
from melaflow.cli.app import app
from melaflow.evaluation.metrics import compute_auc
from melaflow.sources.synthetic import generate_dataset
from tests.evaluation.stub_model import copy_with_edit, publish_stub


def invoke_cli(store, *arguments):
    argv = [*map(str, arguments), "--store", str(store)]
    return CliRunner().invoke(app, argv, env={"COLUMNS": "200"}, catch_exceptions=False)


def get_stdout(result):
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


def read_table(store, run, name):
    return pd.read_parquet(store / "runs" / run / f"{name}.parquet")


def read_final(store, run):
    return read_table(store, run, "predictions").query("model == 'final'").set_index("image_id")


@pytest.fixture
def store(runs, tmp_path):
    """A copy that a test may add runs to."""
    return shutil.copytree(runs.store, tmp_path / "store")


def test_compare_finds_the_worse_run_its_setting_and_its_changed_cases(runs):
    text = get_stdout(invoke_cli(runs.store, "compare", "first", "worse"))
    first, worse = read_final(runs.store, "first"), read_final(runs.store, "worse")
    difference = compute_auc(worse.label, worse.probability) - compute_auc(
        first.label, first.probability
    )
    assert text.startswith("Use first: the alternative falls short of its target")
    assert f"worse has a lower AUC than first: {difference:+.3f}" in text
    assert re.search(
        r"Parameters that differ first worse ─+ seed 0 2 Images that differ None", text
    )
    changed = first.flagged != worse.flagged
    counts = [
        (changed & (first.label == label) & (worse.flagged == is_flagged)).sum()
        for label in (1, 0)
        for is_flagged in (True, False)
    ]
    assert f"{changed.sum()} images, {first.label[changed].sum()} with melanoma" in text
    assert "worse {} {} {} {} ".format(*counts) in text


def test_compare_and_the_gate_report_the_same_difference_within_sources(runs, tmp_path):
    def assign_clinics(rows):
        return rows.assign(
            source=np.where(rows.lesion_id.str[-2].astype(int) % 2, "north", "south")
        )

    generate_dataset(tmp_path / "generated", lesions=400)
    data, store = (
        copy_with_edit(tmp_path / "generated", tmp_path / "data", assign_clinics),
        tmp_path / "s",
    )
    gate = {"promote": True, "min_auc": 0, "min_sensitivity": 0, "min_melanomas": 10}
    for name, noise in (("old", 8), ("new", 0)):
        publish_stub(tmp_path / name, data, store, name, noise=noise, overrides=gate)
    decision = json.loads((store / "runs/new/run.json").read_text())["decision"]
    assert (decision["verdict"], set(decision["by_source"])) == ("promoted", {"north", "south"})
    expected = "{:+.3f} ({:+.3f} to {:+.3f})".format(decision["difference"], *decision["interval"])
    text = get_stdout(invoke_cli(store, "compare", "old", "new"))
    assert f"new has a higher AUC than old within sources: {expected}" in text
    assert "old has a lower AUC than new" in get_stdout(invoke_cli(store, "compare", "new", "old"))


def test_compare_concludes_from_the_gates_images_when_the_challenger_has_more(runs, tmp_path):
    generate_dataset(tmp_path / "extended", lesions=300)
    store = tmp_path / "store"
    gate = {"promote": True, "min_auc": 0, "min_sensitivity": 0, "min_melanomas": 10}
    old = publish_stub(tmp_path / "old", runs.data, store, "old", noise=8, overrides=gate)
    with mock.patch("melaflow.load", return_value=old):
        publish_stub(tmp_path / "new", tmp_path / "extended", store, "new", overrides=gate)
    decision = json.loads((store / "runs/new/run.json").read_text())["decision"]
    text = get_stdout(invoke_cli(store, "compare", "old", "new"))
    assert f"final models on {decision['images']} images" not in text
    assert f"new has a higher AUC than old: {decision['difference']:+.3f}" in text


def test_compare_reports_when_a_difference_is_within_noise(runs, store, tmp_path):
    publish_stub(tmp_path, runs.data, store, "similar", noise=0.3)
    assert get_stdout(invoke_cli(store, "compare", "first", "similar")).startswith(
        "No clear winner between first and similar. The AUC of similar is within noise of first"
    )


def test_compare_counts_images_by_content_and_uses_the_newer_labels(runs, store, tmp_path):
    before = read_final(store, "first")
    relabelled = before.index[before.label == 0][-1][:-2]
    generate_dataset(tmp_path / "extended", lesions=204)

    def relabel_and_drop(rows):
        rows.loc[rows.lesion_id == relabelled, "dx"] = "mel"
        return rows[3:]

    publish_stub(
        tmp_path,
        copy_with_edit(tmp_path / "extended", tmp_path / "data", relabel_and_drop),
        store,
        "extended",
    )
    old, new = (
        read_table(store, run, "split").set_index("image_id") for run in ("first", "extended")
    )
    added, changed = len(new) - len(old) + 3, old.index.str.startswith(relabelled).sum()
    text = get_stdout(invoke_cli(store, "compare", "first", "extended"))
    assert f"extended {added} 3 {changed} " in text
    shared = read_final(store, "extended").loc[lambda rows: rows.index.isin(before.index)]
    assert f"on {len(shared)} images, {shared.label.sum()} with melanoma" in text
    # `hostile` has the same images under other ids, but for one.
    assert "hostile 0 1 0 " in get_stdout(invoke_cli(store, "compare", "first", "hostile"))


def test_compare_leaves_out_images_whose_lesion_a_run_trained_on(runs, store, tmp_path):
    publish_stub(tmp_path, runs.data, store, "leaky", overrides={"split_by": "image"})
    rows = read_table(store, "leaky", "split")
    shared = rows[(rows.split == "test") & rows.image_id.isin(read_final(store, "first").index)]
    seen = shared.group.isin(rows.group[rows.split != "test"]).sum()
    text = get_stdout(invoke_cli(store, "compare", "first", "leaky"))
    assert seen > 0
    assert f"The final models on {len(shared) - seen} images" in text
    assert f"Left out: {seen} image" in text
    assert "Too few cases to tell leaky from first" in text


def test_compare_reports_when_runs_share_no_test_image(store, tmp_path):
    generate_dataset(tmp_path / "data", lesions=40, seed=5)
    publish_stub(tmp_path, tmp_path / "data", store, "disjoint")
    text = get_stdout(
        invoke_cli(store, "compare", "first", "disjoint", "--out", tmp_path / "page.html")
    )
    assert "No test image is new to both first and disjoint" in text
    assert "Each run on its own test images" in text


def test_compare_refuses_a_run_of_a_newer_format(runs, store, tmp_path):
    with mock.patch.dict("melaflow.records.MIGRATIONS", Metrics=[dict]):
        publish_stub(tmp_path, runs.data, store, "newer")
    message = invoke_cli(store, "compare", "first", "newer").stderr
    assert "runs/newer/metrics.json has format 2" in message
    assert "Upgrade melaflow" in message


def test_users_text_stays_text_in_the_terminal(runs):
    assert f"deciding_source {runs.text}" in get_stdout(
        invoke_cli(runs.store, "compare", "first", "hostile")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "first"], "two or more runs"),
        (["compare", "first", "first"], "each once"),
        (["compare", "first", "wrose"], "Did you mean 'worse'?"),
        (["evaluate"], "--data SOURCE"),
        (["evaluate", "--data", "x", "-p", "target_sensitivity=0.5"], "takes only"),
        (["evaluate", "--data", "x", "--out", "a", "--scores", "./a"], "different files"),
        (["compare", "first", "worse", "-p", "label_map=MM=melanoma"], "--data SOURCE"),
    ],
)
def test_invalid_arguments_get_one_message(runs, arguments, message):
    result = invoke_cli(runs.store, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_evaluate_on_a_runs_own_data_gives_its_test_metrics(runs, monkeypatch, tmp_path):
    monkeypatch.setattr("melaflow.load", lambda _: runs.model)
    arguments = ["evaluate", "--data", runs.data, "--model", "first"]
    actual = json.loads(
        invoke_cli(runs.store, *arguments, "--json", "--out", tmp_path / "a").stdout
    )
    stored = json.loads((runs.store / "runs/first/metrics.json").read_text())
    assert actual["models"] == stored["models"]
    seen = len(read_table(runs.store, "first", "split")) - stored["images"]
    assert actual["left_out_as_seen"] == seen
    assert f"Left out: {seen} images" in (tmp_path / "a").read_text(encoding="utf-8")
    assert f"Left out: {seen} images" in get_stdout(invoke_cli(runs.store, *arguments))


def test_evaluate_takes_data_of_one_class(runs, monkeypatch, tmp_path):
    monkeypatch.setattr("melaflow.load", lambda _: runs.model)
    data = copy_with_edit(
        runs.directory / "naevi", tmp_path / "data", lambda rows: rows.assign(dx="MX")
    )
    arguments = ["--data", data, "-p", "label_map=MX=melanoma", "--out", tmp_path / "page.html"]
    assert "final undefined" in get_stdout(invoke_cli(runs.store, "evaluate", *arguments))
    assert "undefined" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_rendering_stored_metrics_in_the_terminal_imports_no_pandas():
    code = "import sys, melaflow.report.terminal; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_evaluate_says_that_a_model_falls_short_and_gives_the_adapt_command(runs, monkeypatch):
    monkeypatch.setattr("melaflow.load", lambda _: runs.worse)
    options = ["--model", "first", "--data", str(runs.data), "-p", "label_map=M M=melanoma"]
    argv = ["evaluate", *options, "--store", str(runs.store)]
    output = CliRunner().invoke(app, argv, env={"COLUMNS": "60"}).stdout
    home = read_final(runs.store, "first").query("label == 1").flagged.mean()
    assert output.startswith("Falls short of its 90% target")
    assert f"On its own data it caught {home:.1%}" in " ".join(output.split())
    [command] = (line for line in output.splitlines() if "melaflow adapt" in line)
    assert shlex.split(command) == ["melaflow", "adapt", *argv[1:]]


def test_evaluate_writes_the_scores_that_python_returns(runs, monkeypatch, tmp_path):
    monkeypatch.setattr("melaflow.load", lambda _: runs.model)
    data = copy_with_edit(runs.data, tmp_path / "data", lambda rows: rows.assign(source="=1+1"))
    arguments = ["evaluate", "--data", data, "--model", "first", "--scores", tmp_path / "s.csv"]
    get_stdout(invoke_cli(runs.store, *arguments))
    result = melaflow.evaluate(data, model="first", store=runs.store)
    stored = read_final(runs.store, "first")
    assert result.scores.set_index("image_id").probability.to_dict() == stored.probability.to_dict()
    assert (set(result.scores.run), set(result.scores.threshold)) == ({"first"}, {0.4})
    expected = result.scores.assign(source="'=1+1")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "s.csv"), expected, check_dtype=False)
    with pytest.raises(melaflow.Refusal, match="seed is not a setting for reading data"):
        melaflow.evaluate(data, store=runs.store, seed=1)
