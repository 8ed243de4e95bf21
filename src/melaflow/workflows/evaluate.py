"""Scores labelled images with a trained model, at the model's own thresholds."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import melaflow
from melaflow import events
from melaflow.dataset import provenance
from melaflow.dataset.folds import OUT_OF_FOLD_FILE
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.dataset.summary import DataSummary
from melaflow.errors import Refusal
from melaflow.evaluation.drift import detect_drift
from melaflow.evaluation.metrics import compute_mask_metrics
from melaflow.evaluation.records import EmptyEvaluation
from melaflow.evaluation.stored import Evaluation
from melaflow.evaluation.summary import summarize_predictions
from melaflow.model.predictions import build_predictions, join_final
from melaflow.report.gallery import render_gallery

if TYPE_CHECKING:
    from melaflow.model.scoring import Model

_BATCH_SIZE = 256  # Bounds the memory of the predicted masks.


class NoUnseenImages(Refusal):
    def __init__(self, image_count: int) -> None:
        super().__init__(
            f"The model was built on all {image_count:,} of these images, or on others of the same "
            "lesions or patients, so they can't test it. Evaluate it on external data."
        )
        self.image_count = image_count


def evaluate_test_set(
    model: Path, test: Path, history: Path, output_directory: Path, external: Path | None = None
) -> None:
    """The pipeline's evaluate step. `external` is the ingested `external_data`."""
    scorer, partition = melaflow.load(model), Partition.open(test)
    evaluation = evaluate_cases(scorer, partition, partition.table)
    seen = TrainingProvenance.load(history / provenance.FILE)
    # Nonzero only with split_by=image, whose leakage is part of the papers' protocol.
    evaluation.metrics.leaked = int(seen.find_overlap(partition.table).sum())
    if external is not None:
        try:
            # Nor are test rows external.
            seen = TrainingProvenance.from_tables(seen.table, partition.table)
            evaluation.metrics.external = evaluate_unseen(scorer, external, seen)[0].metrics
        except NoUnseenImages as refusal:  # Must not fail a run whose model is trained.
            events.emit_note(str(refusal))
            evaluation.metrics.external = EmptyEvaluation(left_out_as_seen=refusal.image_count)
    histories = json.loads((history / "history.json").read_bytes())
    if (history / OUT_OF_FOLD_FILE).exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        cases = pd.read_parquet(shutil.copy(history / OUT_OF_FOLD_FILE, output_directory))
        tested = join_final(evaluation.cases, evaluation.predictions)
        cases = pd.concat([cases, tested], join="inner", ignore_index=True)
        evaluation.metrics.cross_validation = summarize_predictions(
            cases, cases.assign(model="final"), scorer.description
        )
    replace(evaluation, history=histories).save(output_directory)


def evaluate_unseen(
    model: "Model", dataset: Path, seen: TrainingProvenance, patient_ids: str = "per_source"
) -> tuple[Evaluation, DataSummary]:
    """Evaluate on an ingested data set, excluding the images and groups in `seen`."""
    partition = Partition.open(dataset)
    is_seen = seen.find_overlap(partition.table, patient_ids)
    if is_seen.all():
        raise NoUnseenImages(len(is_seen))
    evaluation = evaluate_cases(model, partition, partition.table[~is_seen])
    data = DataSummary.load(dataset)
    evaluation.metrics.left_out_as_seen = int(is_seen.sum())
    evaluation.metrics.skipped = data.skipped
    evaluation.metrics.drift = detect_drift(model, partition.pixels, evaluation.cases["group"])
    return evaluation, data


def evaluate_cases(
    model: "Model",
    partition: Partition,
    cases: pd.DataFrame,
    predictions: pd.DataFrame | None = None,
) -> Evaluation:
    """`cases` is a subset of the partition's table, with its index.

    Cross-validated `predictions` replace the model's own, if it was fitted to these cases.
    """
    probabilities, columns = _score_rows(model, partition, cases.index.to_numpy())
    cases = cases.drop(columns=["location", "links", "signature"]).join(columns)
    if predictions is None:
        by_name = {name: probabilities[name].to_numpy() for name in model.names}
        predictions = build_predictions(cases, by_name, model.thresholds)
    metrics = summarize_predictions(cases, predictions, model.description)
    gallery = render_gallery(model, partition, join_final(cases, predictions))
    return Evaluation(metrics, predictions, cases, gallery)


def _score_rows(
    model: "Model", partition: Partition, rows: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Indexed by `rows`: each model's probabilities; out-of-distribution flags and mask metrics."""
    probabilities, columns = [], []
    with events.track_progress("Scoring images", len(rows)) as advance:
        for batch in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)):
            scores = model.score(partition.pixels[batch])
            probabilities.append(pd.DataFrame(scores.probabilities, batch))
            columns.append(pd.DataFrame({"unfamiliar": scores.is_outlier}, batch))
            if scores.masks is not None and not model.description.pseudo_masks:
                has_mask = partition.table["has_mask"].to_numpy()[batch]
                overlaps = compute_mask_metrics(partition.masks[batch], scores.masks)
                for key, values in overlaps.items():
                    columns[-1][key] = np.where(has_mask, values, np.nan)
            advance(len(batch))
    return pd.concat(probabilities), pd.concat(columns)
