"""Writes version-1.tar.xz: a store of format version 1, and the generated data behind it.

It runs only against commit ee6e291, installed with that commit's constraints.txt:

    OLD_CHECKOUT/.venv/bin/python tests/released/write_version_1.py

The archive stands for users' stores, so a failing test is never a reason to write it again.

The networks have their real architectures, 480 MB in all. Each large weight tensor is frozen at a
repeating sequence, which compresses to almost nothing, and training fits the other parameters.
"""

import contextlib
import os
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

from melaflow.check import plan_run, read_listing
from melaflow.covd.step import covd
from melaflow.data.ingest import ingest
from melaflow.data.split import split
from melaflow.data.synthetic import generate
from melaflow.evaluation.evaluate import evaluate
from melaflow.iaoedtt import steps
from melaflow.model.blend import blend
from melaflow.registry.anchor import read_anchor
from melaflow.registry.publish import publish
from melaflow.settings import Settings
from melaflow.training import loop

ARCHIVE = Path(__file__).resolve().with_name("version-1.tar.xz")
PERIOD = 211
SETTINGS = {
    "data": ["clinic"],
    "store": "store",
    "weights": "none",
    "gpus": "0",
    "image_size": 48,
    "unet_size": 32,
    "resnet_size": 32,
    "batch_size": 16,
    "views": 2,
    "covd_epochs": 12,
    "covd_learning_rate": 5e-3,
    "unet_epochs": 4,
    "resnet_epochs": 24,
    "aoa_evaluations": 4,
    "promote": True,
    "min_auc": 0,
    "min_sensitivity": 0,
    "min_melanomas": 1,
}


def fit_small_parameters(name, network, *arguments):
    for parameter in network.parameters():
        if parameter.ndim > 1 and parameter.numel() > 5000:
            sequence = parameter.data.flatten()[:PERIOD].repeat(parameter.numel() // PERIOD + 1)
            parameter.data = sequence[: parameter.numel()].reshape(parameter.shape).clone()
            parameter.requires_grad_(False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.3
            module.weight.data.clamp_(min=0.2)  # A scale of zero would hide its block's weights.
        if isinstance(getattr(module, "gamma", None), torch.nn.Parameter):
            module.gamma.data.fill_(0.2)
    return loop.fit(name, network, *arguments)


def write_run(name, **changes):
    settings, work = Settings.parse(SETTINGS | changes | {"run_name": name}), Path(name)
    plan = plan_run(settings)
    ingest(read_listing(plan.ingest["listing"]), settings, work / "all")
    roles = ("train", "validation", "test", "mask_source", "record")
    split(work / "all", settings, read_anchor(plan.split["anchor"]), **{r: work / r for r in roles})
    members = [work / backbone for backbone in settings.covd_backbones]
    for member in members:
        covd(work / "train", member.name, settings, member)
    if "iaoedtt" in settings.methods:
        steps.gabor(work / "train", settings, work / "gabor")
        steps.unet(work / "train", work / "mask_source", work / "gabor", settings, work / "unet")
        steps.ensemble(work / "train", work / "unet", settings, work / "ensemble")
        steps.aoa_gru(work / "ensemble", settings, work / "iaoedtt")
        members.append(work / "iaoedtt")
    blend(members, work / "validation", settings, model=work / "model", history=work / "history")
    evaluate(work / "model", work / "test", work / "history", work / "evaluation")
    inputs = {step: work / step for step in ("model", "test", "evaluation", "record")}
    publish(parameters=plan.parameters, job_id=name, **inputs)


def write_data(lesion_count):
    """Patients are numbered from 1, and have two lesions each."""
    generate(Path("clinic"), lesions=lesion_count)
    table = pd.read_csv("clinic/metadata.csv")
    table["patient_id"] = pd.factorize(table["lesion_id"])[0] // 2 + 1
    table.to_csv("clinic/metadata.csv", index=False)


def main():
    write_data(90)
    write_run("both-methods", covd_backbones=["resnest14d.gluon_in1k"])
    write_data(100)
    uncalibrated = {"methods": ["covd"], "calibrate": False, "covd_epochs": 5, "min_auc": 1}
    write_run("other-backbones", covd_backbones=Settings().covd_backbones[1:], **uncalibrated)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for directory in ("clinic", "store"):
            archive.add(directory)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch.dict(os.environ, MELAFLOW_CACHE=f"{scratch}/cache"),
        mock.patch("melaflow.covd.step.fit", fit_small_parameters),
        mock.patch("melaflow.iaoedtt.steps.fit", fit_small_parameters),
    ):
        torch.set_num_threads(1)
        main()
