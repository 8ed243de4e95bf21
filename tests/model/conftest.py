"""One small model with both methods, trained once through the library's steps."""

import os
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from PIL import Image
from typer.testing import CliRunner

import melaflow
from melaflow.cli.app import app
from melaflow.covd.step import train_covd
from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.partition import Partition
from melaflow.dataset.split import split_dataset
from melaflow.form import Settings
from melaflow.iaoedtt import steps
from melaflow.model.blend import blend_members
from melaflow.registry.records import ChampionPointer, Manifest
from melaflow.sources import synthetic
from melaflow.sources.listing import scan_sources
from melaflow.version import compute_file_digest


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    synthetic.generate_dataset(root / "raw")
    settings = Settings(
        data=[str(root / "raw")],
        weights="none",
        image_size=48,
        unet_size=32,
        resnet_size=32,
        covd_max_size=40,
        batch_size=16,
        views=2,
        covd_epochs=5,
        covd_learning_rate=5e-3,
        unet_epochs=1,
        resnet_epochs=1,
        aoa_evaluations=4,
    )
    ingest_listing(scan_sources(settings), settings, root / "all")
    parts = ("train", "validation", "test", "mask_source", "record")
    split_dataset(root / "all", settings, None, **{part: root / part for part in parts})
    steps.build_gabor_bank(root / "train", settings, root / "gabor")
    steps.train_unet(root / "train", root / "mask_source", root / "gabor", settings, root / "unet")
    steps.train_ensemble(root / "train", root / "unet", settings, root / "ensemble")
    steps.tune_gru(root / "ensemble", settings, root / "iaoedtt")
    train_covd(root / "train", "test_resnet", settings, root / "covd")
    members = [root / "covd", root / "iaoedtt"]
    blend_members(
        members, root / "validation", settings, model=root / "model", history=root / "history"
    )
    return SimpleNamespace(
        directory=root,
        settings=settings,
        model=melaflow.load(root),
        test=Partition.open(root / "test"),
    )


@pytest.fixture(scope="session")
def model_store(trained, tmp_path_factory):
    """A store whose champion, `first`, and whose later run, `second`, have the trained model."""
    root = tmp_path_factory.mktemp("store")
    for name in ("first", "second"):
        model = shutil.copytree(
            trained.directory / "model", root / "runs" / name / "model", copy_function=os.link
        )
        files = {f"model/{file.name}": compute_file_digest(file) for file in model.iterdir()}
        manifest = Manifest(job_id=name, published=datetime.now(UTC), decision=None, files=files)
        (model.parent / Manifest.FILE).write_bytes(manifest.to_bytes())
    pointer = ChampionPointer(run="first", held=False, history=[])
    (root / ChampionPointer.FILE).write_bytes(pointer.to_bytes())
    return root


@pytest.fixture(scope="session")
def run_predict(model_store):
    def run_predict(*arguments, exit_code=0):
        arguments = ["predict", *map(str, arguments), "--store", str(model_store)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_predict


@pytest.fixture(scope="session")
def tinted_images(trained, tmp_path_factory):
    """A directory of test images as another camera might have taken them."""
    directory = tmp_path_factory.mktemp("other clinic")
    for index, pixels in enumerate(trained.test.pixels[:40]):
        Image.fromarray((pixels * [0.8, 0.9, 1]).astype("uint8")).save(directory / f"{index}.png")
    return directory
