"""Detection of near-duplicate images that are labelled both melanoma and not."""

from collections.abc import Collection
from itertools import product

import numpy as np
import pandas as pd

from melaflow.dataset.groups import compute_group_ids
from melaflow.sources.findings import Findings, format_truncated_list
from melaflow.sources.stream import read_pixels

_SIDE = 8
# In 8-bit levels. Resizing and JPEG compression stay below it.
_MAX_MEAN_DIFFERENCE = 3
_CONFLICT = (
    "These files are copies of one image, but are labelled both melanoma and not. Give their "
    "correct labels (or skip) in a table with the columns image_id and label, as the setting "
    "corrections"
)


def check_duplicate_labels(
    table: pd.DataFrame, corrected_ids: Collection[str], findings: Findings
) -> None:
    """Report each conflicting cluster, unless corrections label every image of it."""
    # Near-duplicates share a group, so only groups with both labels need a second search.
    mixed = table[table.groupby("group")["label"].transform("nunique") > 1]
    if mixed.empty:
        return
    for _, cluster in mixed.groupby(compute_group_ids(mixed.assign(group="", links=""))[0]):
        is_corrected = cluster["image_id"].isin(corrected_ids).all()
        if cluster["label"].nunique() > 1 and not is_corrected and _has_conflicting_copy(cluster):
            files = cluster["location"] + " is " + cluster["diagnosis"]
            findings.problems[_CONFLICT].append(f"[{format_truncated_list(files)}]")


def _has_conflicting_copy(cluster: pd.DataFrame) -> bool:
    """Whether the pixels confirm the hashes: a false match may join groups, but not stop a run."""
    melanomas, others = (
        [image.pixels for image in read_pixels(locations, _SIDE) if image.pixels is not None]
        for locations in (cluster["location"][cluster["label"] == label] for label in (1, 0))
    )
    return any(
        np.abs(np.rot90(view, turns).astype(int) - other).mean() <= _MAX_MEAN_DIFFERENCE
        for melanoma, other in product(melanomas, others)
        for view in (melanoma, melanoma[::-1])
        for turns in range(4)
    )
