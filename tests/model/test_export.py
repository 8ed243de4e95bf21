import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from melaflow import Refusal
from melaflow.form import Settings
from melaflow.images.decoder import decode_image
from melaflow.registry.runs import open_run
from melaflow.store import open_store
from melaflow.workflows.evaluate import evaluate_test_set
from melaflow.workflows.export import export_run
from tests.evaluation.stub_model import publish_outputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(trained, tmp_path_factory):
    root, store = trained.directory, str(tmp_path_factory.mktemp("store"))
    evaluate_test_set(root / "model", root / "test", root / "history", root / "evaluation")
    publish_outputs(root, Settings(store=store, run_name="first"))
    return open_run(open_store(store), "first")


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "onnx"
    export_run(run, directory)
    return directory


def run_example(exported, paths):
    pytest.importorskip("onnxruntime")
    command = [sys.executable, "-I", exported / "example.py", *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    return [float(line.split("\t")[1]) for line in result.stdout.splitlines()]


def test_the_example_reproduces_predict(trained, exported):
    paths = list(trained.test.table["location"][:12])
    expected = trained.model.predict(paths)["probability"]
    np.testing.assert_allclose(run_example(exported, paths), expected, atol=1e-3)


def test_onnxruntime_reproduces_predict_on_real_images(trained, exported, shared_data):
    paths = sorted((shared_data / "full-size").iterdir())
    expected = trained.model.predict(paths)
    pixels = np.stack([decode_image(path.read_bytes(), 48) for path in paths])
    session = pytest.importorskip("onnxruntime").InferenceSession(exported / "model.onnx")
    probability, unfamiliar = session.run(None, {"pixels": pixels})
    np.testing.assert_allclose(probability, expected["probability"], atol=1e-3)
    assert unfamiliar.tolist() == expected["unfamiliar"].tolist()
    np.testing.assert_allclose(run_example(exported, paths), probability, atol=1e-3)


def test_an_export_names_no_image_and_no_local_path(trained, exported):
    files = {file.name: file.read_bytes() for file in exported.iterdir()}
    assert set(files) == {"model.onnx", "example.py", "MODEL_CARD.md"}
    train = pd.read_parquet(trained.directory / "train" / "table.parquet").iloc[0]
    for private in (train["image_id"], train["content_hash"], train["group"], sys.prefix):
        assert not any(private.encode() in content for content in files.values())
    assert f"{trained.model.thresholds['final']:.6f}".encode() in files["MODEL_CARD.md"]


def test_an_export_replaces_nothing(run, exported):
    with pytest.raises(Refusal, match="not an empty directory"):
        export_run(run, exported)
