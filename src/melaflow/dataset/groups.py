"""Groups: the images that are joined through a patient, a lesion or their content."""

import hashlib
from collections import Counter

import numpy as np
import pandas as pd

from melaflow.dataset.perceptual_hash import find_near_duplicates
from melaflow.sources.connected_components import find_components
from melaflow.sources.links import remove_scope

# All are hashes. `links` holds those of the patient, lesion and ISIC id, separated by spaces.
IDENTITY = ["group", "content_hash", "links", "signature"]
MIN_GROUPS = 10
"""Fewer groups could identify a patient, and are too few for a bootstrap interval."""
_PRIORITY = {"patient": 0, "lesion": 1, "isic": 2, "name": 3, "content": 4}


def compute_group_ids(*tables: pd.DataFrame) -> list[np.ndarray]:
    """For each table, the group id of each row. The ids are comparable across the tables."""
    rows = pd.concat([table[IDENTITY] for table in tables])
    groups, contents, links, signatures = (rows[name].tolist() for name in IDENTITY)
    keys: list[list[object]] = [
        [*linked.split(), *filter(None, others)]
        for linked, *others in zip(links, groups, contents, signatures, strict=True)
    ]
    for pair in find_near_duplicates(signatures):
        for row in pair:
            keys[row].append(pair)
    ids = np.array(find_components(keys), int)
    return np.split(ids, np.cumsum([len(table) for table in tables])[:-1])


def name_groups(table: pd.DataFrame) -> list[str]:
    """Each row's group, named after its top-priority id so that a new image seldom renames it."""
    ids = compute_group_ids(table.assign(group=""))[0].tolist()
    best: dict[int, tuple[int, str]] = {}
    rows = zip(ids, table["links"].tolist(), table["content_hash"].tolist(), strict=True)
    for group_id, links, content in rows:
        for key in links.split() or [f"content:{content}"]:
            ranked = (_PRIORITY[key.partition(":")[0]], key)
            best[group_id] = min(best.get(group_id, ranked), ranked)
    # A scope counts only where it is needed, so that renaming a source doesn't change the split.
    counts = Counter(remove_scope(key) for _, key in best.values())
    names = {i: k if counts[remove_scope(k)] > 1 else remove_scope(k) for i, (_, k) in best.items()}
    return [hashlib.sha256(names[group_id].encode()).hexdigest()[:16] for group_id in ids]
