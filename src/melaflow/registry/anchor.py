"""The champion's split, which a challenger keeps so that both can be tested on the same lesions.

The split step reads it by digest from the cache store, without the store's key. Therefore the
keyed links of patients that are still in the data are first replaced by the listing's own.
"""

import hashlib
import io

import pandas as pd

from melaflow.dataset.provenance import name_groups_by_content
from melaflow.errors import Refusal
from melaflow.form import Settings
from melaflow.registry.keys import read_keys, read_provenance
from melaflow.registry.runs import Run, open_champion
from melaflow.settings import IngestSettings, SplitSettings
from melaflow.sources.links import apply_key, remove_scope, restore_links
from melaflow.sources.listing import Listing
from melaflow.store import Store, open_cache_store
from melaflow.version import compute_code_digest

ANCHOR_FILE = "anchor.parquet"
_CACHE_KEY = "anchors/{}.parquet"


def open_challenged_champion(store: Store, settings: Settings) -> Run | None:
    """Refuses a missing champion or key before training, since the gate needs both."""
    champion = open_champion(store) if settings.promote else None
    if champion:
        read_provenance(champion, require_key=settings.patient_ids != "per_source")
    return champion


def choose_anchor(store: Store, settings: Settings, listing: Listing) -> str:
    """The digest of the split to keep, or "" if this run may split freely."""
    champion = open_challenged_champion(store, settings)
    if champion is None:
        return ""
    parameters = champion.read_parameters()
    inputs = (parameters.data_fingerprint, parameters.versions.get("code"))
    is_same_split = inputs == (listing.fingerprint, compute_code_digest()) and all(
        parameters.settings.get(name) == getattr(settings, name)
        for name in (*IngestSettings.model_fields, *SplitSettings.model_fields)
    )
    # The champion's own anchor then gives the champion's split again, and every step stays cached.
    if is_same_split and not parameters.anchor:
        return ""
    table = champion.read_table(ANCHOR_FILE) if is_same_split else read_training_split(champion)
    return write_anchor(_restore_listed_links(table, listing, store))


def read_training_split(run: Run) -> pd.DataFrame:
    """The split that the run's networks were first trained on. An adapted run has it as anchor."""
    return run.read_table(ANCHOR_FILE if run.read_parameters().parent else "split.parquet")


def write_anchor(table: pd.DataFrame) -> str:
    """Put `table` in the cache store, and return the digest by which `read_anchor` finds it."""
    content = table.to_parquet(index=False)
    digest = hashlib.sha256(content).hexdigest()
    open_cache_store().write(_CACHE_KEY.format(digest), content)
    return digest


def _restore_listed_links(table: pd.DataFrame, listing: Listing, store: Store) -> pd.DataFrame:
    listed = {remove_scope(link) for record in listing.records for link in record.links}
    unkeyed = {apply_key(link, key): link for key in read_keys(store).values() for link in listed}
    links = [" ".join(sorted(restore_links(text.split(), unkeyed))) for text in table["links"]]
    return table.assign(group=name_groups_by_content(table), links=links)


def read_anchor(digest: str) -> pd.DataFrame | None:
    if not digest:
        return None
    cache, key = open_cache_store(), _CACHE_KEY.format(digest)
    try:
        return pd.read_parquet(io.BytesIO(cache.read(key)))
    except KeyError:
        raise Refusal(f"{cache.locate(key)} was deleted during this run. Start it again.") from None
