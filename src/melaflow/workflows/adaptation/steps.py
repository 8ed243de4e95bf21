"""The steps of an adaptation that run networks: fine-tune, blend and evaluate."""

from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
import safetensors.torch

import melaflow
from melaflow.dataset import provenance
from melaflow.dataset.folds import NO_FOLD, OUT_OF_FOLD_FILE
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.errors import Refusal
from melaflow.evaluation import bootstrap
from melaflow.evaluation.records import Adaptation
from melaflow.evaluation.summary import compute_model_metrics
from melaflow.model import blend, storage
from melaflow.model.decision_rule import Calibration
from melaflow.model.fine_tuning import fine_tune_network
from melaflow.model.predictions import build_predictions, join_final
from melaflow.model.threshold import count_additional_groups
from melaflow.registry.runs import fetch_model
from melaflow.sources import synthetic
from melaflow.training.member import serialize_weights
from melaflow.workflows.adaptation.parent import open_parent
from melaflow.workflows.adaptation.selection import CandidateSelector
from melaflow.workflows.evaluate import evaluate_cases
from melaflow.workflows.jobs import AdaptationBlendJob, FineTuningJob

_LOGITS, _PREDICTIONS, _SUMMARY = "logits.safetensors", "predictions.parquet", "adaptation.json"
_THRESHOLDS = "thresholds.parquet"


def fine_tune_parent(folded: Path, job: FineTuningJob, output_directory: Path) -> None:
    network, _ = storage.load_model(fetch_model(open_parent(job.parent)))
    logits = fine_tune_network(network, Partition.open(folded), job.settings)
    if not all(np.isfinite(each).all() for each in logits.values()):
        raise Refusal("A fine-tuned network gives NaN. Lower adapt_learning_rate.")
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / _LOGITS).write_bytes(safetensors.numpy.save(logits))
    if "tuned" in logits:
        (output_directory / storage.WEIGHTS).write_bytes(serialize_weights(network))


def blend_adapted(
    folded: Path, tuned: Path, record: Path, job: AdaptationBlendJob, *, model: Path, history: Path
) -> None:
    """Write the chosen model, and in `history` the predictions and the summary to report."""
    network, parent = storage.load_model(fetch_model(open_parent(job.parent)))
    data, logits = Partition.open(folded), safetensors.numpy.load_file(tuned / _LOGITS)
    table = data.table[data.table["fold"] != NO_FOLD]
    calibration = Calibration.read_from(network, parent.blend_weights)
    selector = CandidateSelector(
        network, calibration, table, logits["parent"], logits.get("tuned"), job.settings
    )
    predictions, thresholds = selector.predict_nested()
    choice, rule = selector.select_final()
    if choice == "fine_tune":
        network.load_state_dict(safetensors.torch.load_file(tuned / storage.WEIGHTS))
    rule.calibration.write_to(network)
    is_synthetic = parent.synthetic or synthetic.SOURCE in set(data.table["source"])
    fields = rule.get_description_fields() | {"synthetic": is_synthetic}
    description = parent.model_copy(update=fields)
    blend.fit_reference(network, data)
    seen = TrainingProvenance.load(record / provenance.FILE)
    blend.save_without_ids(model, network, description, seen)

    probabilities = calibration.compute_probabilities(logits["parent"])
    before = join_final(table, build_predictions(table, probabilities, parent.thresholds))
    draws, baseline = map(bootstrap.resample_model, (join_final(table, predictions), before))
    [source] = [each.source for each in rule.guarantees if each.sets_threshold]
    melanomas = table[(table["label"] == 1) & ((table["source"] == source) | (not source))]
    summary = Adaptation(
        parent=job.parent.run,
        choice=choice,
        before=compute_model_metrics(before),
        difference=bootstrap.summarize_difference(
            draws, baseline, bootstrap.count_minority_groups(table)
        ),
        trained_only=len(data.table) - len(table),
        more_melanomas=count_additional_groups(melanomas["group"].to_numpy(str), job.settings),
    )
    history.mkdir(parents=True, exist_ok=True)
    (history / _SUMMARY).write_bytes(summary.to_bytes())
    predictions.to_parquet(history / _PREDICTIONS, index=True)
    thresholds.to_parquet(history / _THRESHOLDS, index=True)


def evaluate_adapted(folded: Path, model: Path, history: Path, output_directory: Path) -> None:
    data, predictions = Partition.open(folded), pd.read_parquet(history / _PREDICTIONS)
    table = data.table[data.table["fold"] != NO_FOLD]
    cases = table.join(pd.read_parquet(history / _THRESHOLDS))
    evaluation = evaluate_cases(melaflow.load(model), data, cases, predictions)
    evaluation.metrics.adaptation = Adaptation.model_validate_json(
        (history / _SUMMARY).read_bytes()
    )
    evaluation.save(output_directory)
    join_final(table, predictions).to_parquet(output_directory / OUT_OF_FOLD_FILE, index=False)
