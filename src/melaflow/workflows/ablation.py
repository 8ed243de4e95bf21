"""The trials of an ablation, and its result in the store: STORE/ablations/NAME/."""

import json
import tempfile
from pathlib import Path

from pydantic import JsonValue

from melaflow.covd.settings import CovdSettings
from melaflow.errors import Refusal
from melaflow.form import AblationSettings
from melaflow.records import RunParameters
from melaflow.registry.runs import generate_run_name
from melaflow.report import ablation as report
from melaflow.store import Store, open_store
from melaflow.workflows.jobs import TrainingJob

_SWEPT_LOSSES = ("covd_contrastive", "covd_triplet")
_REPORT_FILE = "ablation.html"


def list_trials(settings: AblationSettings) -> dict[str, dict[str, JsonValue]]:
    """By label, the settings that each trial overrides. Only CovD losses are swept over lambda."""
    trials: dict[str, dict[str, JsonValue]] = {}
    for loss in settings.ablation_losses:
        sweep = settings.ablation_lambdas if loss in _SWEPT_LOSSES else []
        for weight in [0.0] if loss == "none" else [settings.covd_lambda, *sweep]:
            for seed in settings.ablation_seeds:
                label = f"{loss}, lambda {weight}, seed {seed}"
                trials[label] = {"covd_loss": loss, "covd_lambda": weight, "seed": seed}
    return trials


def write_trial_metadata(evaluation: Path, job: TrainingJob) -> None:
    """Identify the trial in `evaluation`, since KFP collects a loop's outputs in any order."""
    settings = CovdSettings.parse(job.settings)
    trial = {"loss": settings.covd_loss, "weight": settings.covd_lambda, "seed": settings.seed}
    (evaluation / "trial.json").write_text(json.dumps(trial))


def refuse_name_in_use(store: Store, name: str) -> None:
    if name and store.has_directory(f"ablations/{name}"):
        raise Refusal(f"{store.location} already has an ablation {name!r}. Choose another name.")


def publish_trials(
    parameters: RunParameters, evaluations: list[Path]
) -> tuple[report.AblationReport, str]:
    """Render `evaluations` into the store. Returns the report and its location."""
    store = open_store(parameters.settings["store"])
    name = parameters.settings["run_name"] or generate_run_name()
    trials = [
        report.Trial(**json.loads((directory / "trial.json").read_text()), evaluation=directory)
        for directory in evaluations
    ]
    with tempfile.TemporaryDirectory() as directory:
        result = report.write_report(trials, Path(directory))
        Path(directory, "parameters.json").write_bytes(parameters.to_bytes())
        files = {file.name: file for file in Path(directory).iterdir()}
        with store.lock() as writer:
            refuse_name_in_use(store, name)
            writer.add_directory(f"ablations/{name}", files, marker=_REPORT_FILE)
    return result, store.locate(f"ablations/{name}/{_REPORT_FILE}")
