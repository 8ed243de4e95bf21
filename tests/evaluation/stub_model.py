"""Runs the real steps around a stub model, which scores the mean intensity of the center."""

import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd

from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.split import split_dataset
from melaflow.form import Settings
from melaflow.model.description import ModelDescription
from melaflow.records import RunParameters
from melaflow.registry.publish import publish_run
from melaflow.settings import DataSettings, IngestSettings, SplitSettings
from melaflow.sources.listing import scan_sources
from melaflow.workflows.evaluate import evaluate_test_set

SEARCH = {
    "best_so_far": [0.5, 0.4, 0.4],
    "parameters": {"learning_rate": 0.01, "width": 32},
    "audit_log_loss": 0.45,
    "audit_auc": 0.875,
}
POINTS = [[0, 0], [1, 2], [-3, 1]]
HISTORY = {
    "curves": {"unet": {"loss": [0.9, 0.4, 0.3]}, "covd": {"loss": [0.7]}},
    "grid": {"weights": [0, 0.5, 1], "log_loss": [0.5, 0.4, 0.6], "auc": [0.8] * 3, "best": 0.5},
    "search": {"aoa": SEARCH, "random": SEARCH},
    "feature_maps": {"covd": {"labels": [1, 0, 0], "before": POINTS, "after": POINTS}},
}


@dataclass
class StubModel:
    """`noise` scales a perturbation of the final logit that depends only on the image."""

    noise: float = 0
    threshold: float = 0.4
    has_segmenter: bool = True
    pseudo_masks: bool = False
    deciding_source: str = ""

    image_size = 48
    names = ("covd", "final")
    drift_reference = None

    @property
    def thresholds(self):
        return {"covd": 0.5, "final": self.threshold}

    @property
    def description(self):
        return ModelDescription(
            target_sensitivity=0.9,
            calibrated=True,
            deciding_source=self.deciding_source,
            sensitivity_confidence=0.95,
            operating_points=[
                {"target_sensitivity": 0.8, "threshold": 0.7},
                {"target_sensitivity": 0.9, "threshold": self.threshold},
                {"target_sensitivity": 0.98, "threshold": 0.01},
            ],
            blend_weights={"covd": 1.0},
            pseudo_masks=self.pseudo_masks,
            synthetic=True,
            image_size=self.image_size,
            thresholds=self.thresholds,
            members=[],
        )

    def score(self, pixels, *, final_only=False):
        logits = (100 - pixels[:, 20:28, 20:28, 0].mean(axis=(1, 2))) / 10
        noisy = logits + self.noise * np.sin(pixels.sum(axis=(1, 2, 3)))
        return SimpleNamespace(
            probabilities={"covd": 1 / (1 + np.exp(-logits)), "final": 1 / (1 + np.exp(-noisy))},
            masks=pixels[..., 1] < 125 if self.has_segmenter else None,
            is_outlier=np.zeros(len(pixels), bool),
        )

    def compute_heat_maps(self, pixels):
        return 1 - pixels[..., 0] / 255

    def compute_gabor_responses(self, pixels):
        return np.diff(pixels[..., 0].astype(float)) - 3


def ingest_source(data, destination):
    ingest_listing(
        scan_sources(DataSettings(data=[str(data)])), IngestSettings(image_size=48), destination
    )
    return destination


def evaluate_stub(
    directory, data, *, external=None, history=HISTORY, settings=None, **model_options
):
    """Run the steps up to evaluate, each into a directory of its name. Returns the model."""
    roles = ("train", "validation", "test", "mask_source", "record")
    split_settings = (settings or Settings()).select_settings(SplitSettings)
    split_dataset(
        ingest_source(data, directory / "all"),
        split_settings,
        None,
        **{r: directory / r for r in roles},
    )
    for name in ("model", "history"):
        (directory / name).mkdir()
    shutil.copy(directory / "validation" / "seen.parquet", directory / "history")
    stub = StubModel(**model_options)
    (directory / "model" / "model.json").write_bytes(stub.description.to_bytes())
    (directory / "history" / "history.json").write_text(json.dumps(history))
    external_dataset = ingest_source(external, directory / "external") if external else None
    with mock.patch("melaflow.load", return_value=stub):
        evaluate_test_set(
            *(directory / name for name in ("model", "test", "history", "evaluation")),
            external_dataset,
        )
    return stub


def publish_stub(directory, data, store, name, *, overrides=None, **options):
    settings = Settings.parse({"store": str(store), "run_name": name, **(overrides or {})})
    model = evaluate_stub(directory, data, settings=settings, **options)
    publish_outputs(directory, settings)
    return model


def publish_outputs(directory, settings, **parameter_values):
    """Publish the steps' outputs in `directory` as the run `settings.run_name`."""
    parameters = RunParameters(
        settings=settings.model_dump(),
        data_fingerprint="0" * 64,
        anchor="",
        versions={"melaflow": "0.1.0"},
        step_seconds={"ingest": 1.5},
        **parameter_values,
    )
    steps = {step: directory / step for step in ("model", "test", "evaluation", "record")}
    publish_run(parameters=parameters, job_id=settings.run_name, **steps)


def copy_with_edit(data, destination, edit):
    """A copy of a generated data set, with `edit` applied to its table."""
    shutil.copytree(data, destination)
    edit(pd.read_csv(destination / "metadata.csv")).to_csv(
        destination / "metadata.csv", index=False
    )
    return destination
