"""Real models, trained once on generated data, and ready to publish."""

import dataclasses
import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from typer.testing import CliRunner

from melaflow.cli.app import app
from melaflow.covd.settings import CovdSettings
from melaflow.covd.step import train_covd
from melaflow.dataset.folds import exclude_fold, write_fold_index
from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.split import split_dataset
from melaflow.form import Settings
from melaflow.model.blend import blend_members
from melaflow.records import RunParameters
from melaflow.registry.anchor import choose_anchor
from melaflow.registry.publish import publish_run
from melaflow.settings import BlendSettings, DataSettings, IngestSettings, SplitSettings
from melaflow.sources.listing import Listing, scan_sources
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from melaflow.version import compute_code_digest
from melaflow.workflows.evaluate import evaluate_test_set

BASE_SETTINGS = {
    "methods": ["covd"],
    "covd_backbones": ["test_resnet"],
    "weights": "none",
    "views": 1,
    "image_size": 32,
    "batch_size": 16,
    "targets": "binary",
    "covd_epochs": 6,
    "covd_learning_rate": 5e-3,
    "promote": True,
    "min_auc": 0,
    "min_sensitivity": 0,
    "min_specificity": 0,
    "min_melanomas": 10,
    "auc_margin": 0.02,
}


@dataclasses.dataclass(frozen=True)
class Job:
    """The outputs of the steps before publish."""

    directory: Path
    settings: Settings
    listing: Listing

    def build_arguments(self, store, name="", job_id=None, **changes):
        changes |= {"store": store.location, "run_name": name}
        settings = self.settings.model_copy(update=changes)
        return {
            "parameters": RunParameters(
                settings=settings.model_dump(),
                data_fingerprint=self.listing.fingerprint,
                anchor=choose_anchor(store, settings, self.listing),
                versions={"code": compute_code_digest()},
                step_seconds={},
            ),
            "job_id": job_id or uuid.uuid4().hex,
            **{part: self.directory / part for part in ("model", "test", "evaluation", "record")},
        }

    def publish(self, store, name="", job_id=None, **changes):
        return publish_run(**self.build_arguments(store, name, job_id, **changes))


def train_job(directory, data, *, anchor=None, label_noise=0.0, **changes):
    """Run the library's steps. `label_noise` is the share of training labels that are flipped."""
    settings = Settings(**BASE_SETTINGS | changes, data=[str(data)])
    listing = scan_sources(settings.select_settings(DataSettings))
    ingest_listing(listing, settings.select_settings(IngestSettings), directory / "dataset")
    parts = {p: directory / p for p in ("train", "validation", "test", "mask_source", "record")}
    split_dataset(directory / "dataset", settings.select_settings(SplitSettings), anchor, **parts)

    table = pd.read_parquet(parts["train"] / "table.parquet")
    flipped = table.sample(frac=label_noise, random_state=0).index
    table.loc[flipped, "label"] = 1 - table.loc[flipped, "label"]
    table.loc[flipped, "diagnosis"] = table.loc[flipped, "label"].map({1: "mel", 0: "nv"})
    table.to_parquet(parts["train"] / "table.parquet")

    model, history = directory / "model", directory / "history"
    members = [directory / f"member-{fold}" for fold in range(settings.folds)]
    for fold, member in enumerate(members):
        is_folded = settings.folds > 1
        with (
            exclude_fold(parts["train"], fold)
            if is_folded
            else nullcontext(parts["train"]) as train
        ):
            train_covd(train, "test_resnet", settings.select_settings(CovdSettings), member)
        if is_folded:
            write_fold_index(member, fold)
    blend_settings = settings.select_settings(BlendSettings)
    blend_members(members, parts["validation"], blend_settings, model=model, history=history)
    evaluate_test_set(model, parts["test"], history, directory / "evaluation")
    return Job(directory, settings, listing)


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """`first` has half the data. `bad`, `poor` and `good` keep its roles, and share a test set."""
    root = tmp_path_factory.mktemp("jobs")
    half, grown = root / "half", root / "grown"
    generate_dataset(half, lesions=160)
    generate_dataset(grown, lesions=320)
    first = train_job(root / "first", half, label_noise=0.35, covd_epochs=3)
    anchor = pd.read_parquet(first.directory / "record" / "split.parquet")
    return SimpleNamespace(
        first=first,
        bad=train_job(root / "bad", grown, anchor=anchor, label_noise=1, covd_epochs=2),
        poor=train_job(
            root / "poor", grown, anchor=anchor, label_noise=0.4, covd_epochs=2, image_size=48
        ),
        good=train_job(root / "good", grown, anchor=anchor),
        reshuffled=train_job(root / "reshuffled", grown, split_seed=1, covd_epochs=1),
    )


@pytest.fixture
def directory_store(tmp_path):
    return open_store(str(tmp_path / "store"))


@pytest.fixture
def run_command():
    """`run_command(store, "promote", "a")` runs the command line in this process."""
    return lambda store, *arguments: CliRunner().invoke(
        app, [*arguments, "--store", store.location]
    )
