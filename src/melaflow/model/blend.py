"""The blend step: everything that is fitted on validation rows, and nothing else."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from melaflow.dataset.folds import OUT_OF_FOLD_FILE, read_fold_index
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import FILE, TrainingProvenance, pseudonymize
from melaflow.errors import Refusal
from melaflow.methods import get_member_class, get_method_index
from melaflow.model import storage
from melaflow.model.decision_rule import Calibration, DecisionRule
from melaflow.model.description import ModelDescription
from melaflow.model.drift_reference import extract_thumbnail_features
from melaflow.model.network import Blend
from melaflow.model.predictions import join_final
from melaflow.settings import BlendSettings
from melaflow.sources import synthetic
from melaflow.training.examples import RowReader
from melaflow.training.fold_ensemble import FoldEnsemble, remove_fold_offsets
from melaflow.training.inference import map_batches, optimize_for_inference
from melaflow.training.member import History, Member, read_description


def blend_members(
    members: list[Path], validation: Path, settings: BlendSettings, *, model: Path, history: Path
) -> None:
    """With folds, each row of `validation` is scored by the networks that didn't train on it."""
    data = Partition.open(validation)
    loaded, histories = _load_members(members)
    network = Blend(loaded).eval()
    logits = (_score_out_of_fold if "fold" in data.table else _score_rows)(network, data)

    def fit_rule(rows: np.ndarray) -> DecisionRule:
        table = data.table[rows]
        labels = table["label"].to_numpy()
        calibration = Calibration.fit(network, logits[rows], labels, settings.calibrate)
        return DecisionRule.fit(calibration, logits[rows], table, settings)

    rule = fit_rule(np.full(len(logits), True))
    rule.calibration.write_to(network)
    description = ModelDescription(
        **rule.get_description_fields(),
        image_size=data.pixels.shape[1],
        pseudo_masks=any(member.has_pseudo_masks for member in loaded),
        synthetic=synthetic.SOURCE in set(data.table["source"]),
        members=storage.describe_members(loaded),
    )
    is_outlier = fit_reference(network, data)
    provenance = TrainingProvenance.load(validation / FILE)
    save_without_ids(model, network, description, provenance)
    history.mkdir(parents=True, exist_ok=True)
    provenance.save(history / FILE)
    merged = _merge_histories(network, histories)
    (history / "history.json").write_text(json.dumps(merged, allow_nan=False))
    if "fold" in data.table:
        # A row's own score takes no part in the blend or the threshold that it is reported with.
        folds = data.table["fold"].to_numpy()
        predictions = pd.concat(
            fit_rule(folds != fold).predict_rows(logits[folds == fold], data.table[folds == fold])
            for fold in np.unique(folds)
        )
        cases = data.table.assign(unfamiliar=is_outlier)
        join_final(cases, predictions).to_parquet(history / OUT_OF_FOLD_FILE, index=False)


def _score_rows(network: Blend, data: Partition, rows: np.ndarray | None = None) -> np.ndarray:
    """The members' logits for the row indexes `rows`, or for all rows."""
    optimized = optimize_for_inference(network, copy=True)
    reader = RowReader((data.pixels, np.arange(len(data.table)) if rows is None else rows))
    (logits,) = map_batches(
        "Scoring validation", reader, lambda b: [optimized.run_members(b).logits], network.area
    )
    if not logits.isfinite().all():
        raise Refusal("A trained network gives NaN on validation. Lower covd_learning_rate.")
    return logits.numpy()


def fit_reference(network: Blend, data: Partition) -> np.ndarray:
    """Fit the statistics of in-distribution images to `data`. Returns its outliers' mask."""
    first = optimize_for_inference(Blend(network.member_list[:1]), copy=True)
    reader = RowReader((data.pixels, np.arange(len(data.table))))
    features, color_statistics = map_batches(
        "Extracting features", reader, first.extract_statistics
    )
    network.feature_cloud.fit(features)
    network.looks_cloud.fit(color_statistics)
    network.drift_reference.fit(
        extract_thumbnail_features(first.member_list[0], reader), data.table
    )
    return network.detect_out_of_distribution(features, color_statistics).numpy()


def save_without_ids(
    directory: Path, network: Blend, description: ModelDescription, provenance: TrainingProvenance
) -> None:
    """Patient ids enter the model only in publish, under the store's key."""
    table = pseudonymize(provenance.table.assign(links=""), b"")
    storage.save_model(directory, network, description, TrainingProvenance.from_tables(table))


def _load_members(directories: list[Path]) -> tuple[list[Member], list[History]]:
    """The members in blend order, with their folds joined, and each one's first history."""
    loaded = []
    for directory in directories:
        member, history = get_member_class(read_description(directory)["method"]).load(directory)
        key = (get_method_index(member.method), member.variant)
        loaded.append((key, read_fold_index(directory), member, history))
    # A cluster collects a loop's outputs in no fixed order.
    loaded.sort(key=lambda item: item[:2])
    members, histories = [], []
    for _, items in groupby(loaded, key=lambda item: item[0]):
        _, _, folds, fold_histories = zip(*items, strict=True)
        members.append(FoldEnsemble(folds) if len(folds) > 1 else folds[0])
        histories.append(fold_histories[0])
    return members, histories


def _score_out_of_fold(network: Blend, data: Partition) -> np.ndarray:
    ensembles = [member for member in network.member_list if isinstance(member, FoldEnsemble)]
    parts, indexes = [], []
    for fold, members in enumerate(zip(*(each.fold_list for each in ensembles), strict=True)):
        indexes.append(np.flatnonzero(data.table["fold"] == fold))
        parts.append(_score_rows(Blend(members), data, indexes[-1]))
    return remove_fold_offsets(np.concatenate(parts)[np.concatenate(indexes).argsort()], data.table)


def _merge_histories(network: Blend, histories: list[History]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for index, member in enumerate(network.member_list):
        renamed = dict(zip(member.names, network.names_by_member[index], strict=True))
        for section, entries in histories[index].items():
            merged.setdefault(section, {}).update({renamed.get(k, k): entries[k] for k in entries})
    return merged
