"""The split step of an adaptation: folds of the images that the parent has not seen."""

from pathlib import Path

from melaflow.dataset.folds import ADAPTATION_FOLD_COUNT, NO_FOLD, assign_folds
from melaflow.dataset.groups import MIN_GROUPS
from melaflow.dataset.ingest import count_cases
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.dataset.split import write_record
from melaflow.dataset.summary import DataSummary
from melaflow.errors import Refusal
from melaflow.registry.keys import read_provenance
from melaflow.workflows.adaptation.parent import open_parent
from melaflow.workflows.jobs import AdaptationSplitJob


def split_into_folds(dataset: Path, job: AdaptationSplitJob, *, folded: Path, record: Path) -> None:
    """Images that the parent has seen get no fold: they train, but score and choose nothing."""
    parent, data = open_parent(job.parent), Partition.open(dataset)
    seen = read_provenance(parent, require_key=job.patient_ids != "per_source")
    is_seen = seen.find_overlap(data.table, job.patient_ids)
    unseen = data.table[~is_seen]
    counts = count_cases(unseen)
    melanomas, others = counts["melanoma_groups"], counts["groups"] - counts["melanoma_groups"]
    if min(melanomas, others) < MIN_GROUPS:
        message = (
            f"The data has {melanomas:,} melanoma and {others:,} other groups (patients or lesions)"
            f" that are new to {parent.name}, and adapt needs {MIN_GROUPS} of each."
        )
        if is_seen.any():
            message += f" {parent.name} has seen {is_seen.sum():,} of the {len(is_seen):,} images."
        origin = is_seen.any() and parent.read_parameters().parent
        remedy = f", or adapt its parent again: --model {origin}" if origin else ""
        raise Refusal(f"{message} Add labelled images{remedy}.")
    folds = assign_folds(unseen, unseen["group"], ADAPTATION_FOLD_COUNT, job.split_seed)
    table = data.table.assign(fold=folds.reindex(data.table.index, fill_value=NO_FOLD))
    data.copy_rows(table, folded)
    summary = DataSummary.load(dataset)
    summary.split_by = "group"
    trained_on = TrainingProvenance.from_tables(seen.table, table, key_ids=seen.key_ids)
    write_record(record, table.assign(split="train"), trained_on, summary)
