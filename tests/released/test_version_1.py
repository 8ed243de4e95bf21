"""A store that release 0.1 wrote, with its own timm and torch, stays fully readable."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import melaflow
from melaflow.cli.app import app
from melaflow.form import Settings
from melaflow.images.decoder import decode_image
from melaflow.model.description import ModelDescription
from melaflow.records import RunParameters
from melaflow.registry.anchor import read_anchor
from melaflow.registry.records import ChampionPointer, Manifest
from melaflow.registry.runs import list_runs, open_champion
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from melaflow.workflows.plan import plan_run
from tests.registry.conftest import BASE_SETTINGS, train_job

CHAMPION, REJECTED = "both-methods", "other-backbones"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version-1")
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    yield directory
    shutil.rmtree(directory)  # 500 MB


def run_command(root, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--store", str(root / "store")])
    assert result.exit_code == 0, result.output
    return result.stdout


def read_predictions(root, run):
    table = pd.read_parquet(root / "store/runs" / run / "predictions.parquet")
    return table.pivot(index="image_id", columns="model", values="probability")


def decode_images(root, image_ids):
    files = [root / f"clinic/images/{image_id}.jpg" for image_id in image_ids]
    return np.stack([decode_image(file.read_bytes(), 48) for file in files])


def test_it_lists_with_every_file_intact(root):
    listed = json.loads(run_command(root, "runs", "--json"))
    statuses = {run["run"]: run["status"] for run in listed["runs"]}
    assert statuses == {CHAMPION: "champion", REJECTED: "rejected"}
    for run in list_runs(open_store(str(root / "store"))):
        assert run.read_parameters().versions["melaflow"] == "0.1.0"
        run.verify_files()


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (ChampionPointer, "champion.json"),
        (Manifest, "runs/*/run.json"),
        (RunParameters, "runs/*/parameters.json"),
        (ModelDescription, "runs/*/model/model.json"),
    ],
)
def test_its_records_are_unchanged_by_a_round_trip(root, kind, pattern):
    contents = [file.read_bytes() for file in (root / "store").glob(pattern)]
    assert contents
    for content in contents:
        assert json.loads(kind.from_bytes(content, pattern).to_bytes()) == json.loads(content)


@pytest.mark.parametrize("run", [CHAMPION, REJECTED])
def test_every_model_scores_the_stored_probabilities(root, run):
    expected = read_predictions(root, run)
    assert expected["final"].std() > 0.01
    scores = melaflow.load(root / "store/runs" / run).score(decode_images(root, expected.index))
    assert scores.probabilities.keys() == set(expected)
    for name, probabilities in scores.probabilities.items():
        assert expected[name].std() > 1e-3, name
        np.testing.assert_allclose(probabilities, expected[name], rtol=0, atol=1e-4, err_msg=name)


def test_it_makes_a_review_page_that_says_drift_is_untested(root, tmp_path):
    images = sorted((root / "clinic/images").iterdir())[:2]
    run_command(root, "predict", *images, "--out", tmp_path / "review.html")
    page = (tmp_path / "review.html").read_text()
    assert page.count("<figure") == 2 and "were not tested for drift" in page


def test_it_compares(root, tmp_path):
    text = run_command(root, "compare", CHAMPION, REJECTED, "--out", tmp_path / "page.html")
    assert f"final models on {len(read_predictions(root, CHAMPION))} images" in text
    assert "Paired differences" in (tmp_path / "page.html").read_text()


def test_evaluate_leaves_out_new_images_of_the_patients_that_it_has_seen(root, tmp_path):
    generate_dataset(tmp_path / "clinic", lesions=45, seed=7)
    table = pd.read_csv(tmp_path / "clinic/metadata.csv")
    table["patient_id"] = pd.factorize(table["lesion_id"])[0] + 1
    table.to_csv(tmp_path / "clinic/metadata.csv", index=False)
    split = pd.read_parquet(root / f"store/runs/{CHAMPION}/split.parquet")
    known = split.merge(pd.read_csv(root / "clinic/metadata.csv"), on="image_id")
    expected = table["patient_id"].isin(known.query("split != 'test'")["patient_id"]).sum()
    arguments = ["--data", tmp_path / "clinic", "--json", "--out", tmp_path / "page.html"]
    assert json.loads(run_command(root, "evaluate", *arguments))["left_out_as_seen"] == expected
    assert "% of melanomas on average" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_it_exports(root, tmp_path):
    run_command(root, "export", "--out", tmp_path / "export")
    assert CHAMPION in (tmp_path / "export/MODEL_CARD.md").read_text()
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "export/model.onnx")
    expected = read_predictions(root, CHAMPION)["final"]
    probabilities, _ = session.run(None, {"pixels": decode_images(root, expected.index)})
    np.testing.assert_allclose(probabilities, expected, rtol=0, atol=1e-4)


def test_it_is_the_champion_of_a_new_challenger_which_keeps_its_split(root, tmp_path):
    store = open_store(str(tmp_path / "store"))
    shutil.copytree(root / "store", store.root, copy_function=lambda a, b: Path(b).hardlink_to(a))
    # Only their patient ids tie these images to the champion's: they are new images.
    data = shutil.copytree(root / "clinic", tmp_path / "clinic")
    random = np.random.default_rng(0)
    for file in sorted((data / "images").iterdir())[:40]:
        Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((160, 120)).save(
            file
        )

    values = BASE_SETTINGS | {"data": [str(data)], "store": store.location, "min_melanomas": 1}
    anchor = read_anchor(plan_run(Settings.parse(values)).split.anchor)
    job = train_job(tmp_path / "job", data, anchor=anchor, covd_epochs=1, min_melanomas=1)
    decision = job.publish(store, "challenger").decision
    assert (decision.champion, decision.left_out_as_seen) == (CHAMPION, 0)
    assert 0 <= decision.champion_auc <= 1
    assert (open_champion(store).name == "challenger") == (decision.verdict == "promoted")
    old, new = (
        pd.read_parquet(store.get_path(f"runs/{run}/split.parquet")).set_index("image_id")["split"]
        for run in (CHAMPION, "challenger")
    )
    assert new[old.index].tolist() == old.tolist()
    assert CHAMPION in run_command(tmp_path, "compare", CHAMPION, "challenger")
