"""The split of a data set into train, validation and test, class by class and in whole groups."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from melaflow import events
from melaflow.dataset import provenance, quotas
from melaflow.dataset.folds import NO_FOLD, assign_folds
from melaflow.dataset.groups import compute_group_ids
from melaflow.dataset.ingest import MASK_SOURCE, count_cases
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance, align_links
from melaflow.dataset.quotas import MIN_GROUPS, MIN_HOLDOUT_GROUPS, ROLES, compute_quotas
from melaflow.dataset.summary import CaseCounts, DataSummary
from melaflow.errors import Refusal
from melaflow.parallel import get_thread_count
from melaflow.settings import SplitSettings

_RECORDED = ["image_id", "group", "label", "split", "content_hash", "source", "links", "signature"]


def split_dataset(
    dataset: Path,
    settings: SplitSettings,
    anchor: pd.DataFrame | None,
    *,
    train: Path,
    validation: Path,
    test: Path,
    mask_source: Path,
    record: Path,
) -> None:
    """Write the four Partitions and the record. `anchor` is the champion's split.parquet."""
    summary = DataSummary.load(dataset)
    quotas.check_grouped(summary, settings)
    if settings.split_by == "group" and not summary.grouped_by:
        events.emit_note("There are no patient or lesion ids: images are grouped by content alone.")
    ingested, masks = Partition.open(dataset), Partition.open(dataset / MASK_SOURCE)
    table = assign_roles(ingested.table, settings, anchor)
    splits = {role: table.loc[table["split"] == role, ingested.table.columns] for role in ROLES}
    if settings.folds > 1:
        folded = _mark_folds(table.loc[table["split"] != "test", ingested.table.columns], settings)
        partitions, held_out = [folded, folded, splits["test"]], folded
        table["fold"] = folded["fold"].reindex(table.index, fill_value=NO_FOLD)
    else:
        marked = splits["train"].assign(holdout=mark_holdout(splits["train"], settings))
        partitions = [marked, splits["validation"], splits["test"]]
        held_out = pd.concat([marked[marked["holdout"]], splits["validation"]])
    with (
        events.track_progress("Writing the split", sum(map(len, partitions))) as advance,
        ThreadPoolExecutor(get_thread_count()) as pool,
    ):
        copies = pool.map(ingested.copy_rows, partitions, (train, validation, test))
        for rows, _ in zip(partitions, copies, strict=True):
            advance(len(rows))

    usable = masks.table[masks.table["has_mask"]]
    if len(usable):
        scored = TrainingProvenance.from_tables(held_out, splits["test"])
        usable = usable[~scored.find_overlap(usable)]
    masks.copy_rows(usable, mask_source)

    trained_on = TrainingProvenance.from_tables(splits["train"], splits["validation"], usable)
    trained_on.save(validation / provenance.FILE)
    summary.split_by, summary.mask_source_images = settings.split_by, len(usable)
    summary.splits = {role: CaseCounts(**count_cases(rows)) for role, rows in splits.items()}
    write_record(record, table, trained_on, summary)


def write_record(
    directory: Path, table: pd.DataFrame, trained_on: TrainingProvenance, summary: DataSummary
) -> None:
    """The files about a run's data that the publish step stores."""
    directory.mkdir(parents=True, exist_ok=True)
    trained_on.save(directory / provenance.FILE)
    table.filter([*_RECORDED, "fold"]).to_parquet(directory / "split.parquet", index=False)
    (directory / "data.json").write_bytes(summary.to_bytes())


def assign_roles(
    table: pd.DataFrame, settings: SplitSettings, anchor: pd.DataFrame | None = None
) -> pd.DataFrame:
    """`table` with the column `split`. Neither the order of its rows nor `seed` affects it."""
    roles: dict[str, str] = {}
    if anchor is not None and settings.split_by == "group":
        table, roles = _keep_roles(table, anchor)
    units = _get_units(table, settings)
    classes = _order_by_class(units, table["label"], f"split {settings.split_seed}")
    quotas.check_group_counts(len(classes[0]), len(classes[1]), settings)
    for ordered, name in zip(classes, ("melanoma", "other"), strict=True):
        inherited = np.array([sum(roles.get(unit) == role for unit in ordered) for role in ROLES])
        capacity = np.maximum(compute_quotas(len(ordered), settings.split_fractions) - inherited, 0)
        new = [unit for unit in ordered if unit not in roles]
        added = compute_quotas(len(new), capacity.tolist()) if new else [0, 0, 0]
        roles |= zip(new, np.repeat(ROLES, added).tolist(), strict=True)
        for role, count, minimum in zip(ROLES, inherited + added, MIN_GROUPS, strict=True):
            if count < minimum:
                raise Refusal(
                    f"With the champion's split kept, {role} has {count} {name} groups and needs "
                    f"{minimum}. Add labelled images, or set promote=false for a new split."
                )
    return table.assign(split=units.map(roles))


def mark_holdout(train: pd.DataFrame, settings: SplitSettings) -> pd.Series:
    """Which train rows are reserved for the stackers: whole groups, by class."""
    chosen = []
    salt = f"holdout {settings.split_seed}"
    for ordered in _order_by_class(train["group"], train["label"], salt):
        if len(ordered) < MIN_GROUPS[0]:
            raise Refusal(
                f"Train has {len(ordered)} groups (patients or lesions) of one class, and needs "
                f"{MIN_GROUPS[0]} of each. Add labelled images"
                f"{', or raise folds' if settings.folds > 1 else ''}."
            )
        count = round(len(ordered) * settings.holdout_fraction)
        chosen += ordered[: max(count, MIN_HOLDOUT_GROUPS)]
    return train["group"].isin(chosen)


def _get_units(table: pd.DataFrame, settings: SplitSettings) -> pd.Series:
    return table["group" if settings.split_by == "group" else "content_hash"]


def _mark_folds(table: pd.DataFrame, settings: SplitSettings) -> pd.DataFrame:
    """`table` with the column `fold`, and `holdout_K` for the networks that leave out fold K."""
    folds = assign_folds(table, _get_units(table, settings), settings.folds, settings.split_seed)
    holdouts = {
        f"holdout_{fold}": mark_holdout(table[folds != fold], settings).reindex(
            table.index, fill_value=False
        )
        for fold in range(settings.folds)
    }
    return table.assign(fold=folds, **holdouts)


def _order_by_class(units: pd.Series, labels: pd.Series, salt: str) -> tuple[list[str], list[str]]:
    """The units with any melanoma and those with none, each ordered by a hash."""

    def sort_by_hash(names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: hashlib.sha256(f"{salt} {name}".encode()).digest())

    melanoma = set(units[labels == 1].tolist())
    return sort_by_hash(melanoma), sort_by_hash(set(units.tolist()) - melanoma)


def _keep_roles(table: pd.DataFrame, anchor: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The roles that groups had in `anchor`. Of several, train wins and then validation.

    Groups that the champion knew to be one stay one, even if the image that joined them is gone.
    """
    old_ids, new_ids = compute_group_ids(anchor, align_links(anchor, table, "shared"))
    earliest = anchor["split"].map(ROLES.index).groupby(old_ids).min()
    names = table["group"].groupby(new_ids).transform("min")
    ranks = zip(names.tolist(), earliest.reindex(new_ids, fill_value=-1), strict=True)
    roles = {name: ROLES[rank] for name, rank in ranks if rank >= 0}
    return table.assign(group=names), roles
