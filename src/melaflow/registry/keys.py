"""The keys of the hashed patient and lesion ids in a store's runs: STORE/keys/KEY_ID."""

import hashlib
import io
import re
import secrets
from dataclasses import replace

import pandas as pd

from melaflow.dataset.provenance import FILE, TrainingProvenance
from melaflow.errors import Refusal
from melaflow.registry.runs import Run
from melaflow.sources.links import add_scope
from melaflow.store import Store

_DIRECTORY = "keys"


def get_key_id(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:16]


def read_keys(store: Store) -> dict[str, bytes]:
    """The store's intact keys by id. There are several once runs were copied in with theirs."""
    names = (name for name in store.list(_DIRECTORY) if re.fullmatch(r"keys/[0-9a-f]{16}", name))
    keys = {name.rpartition("/")[2]: store.read(name) for name in names}
    return {key_id: key for key_id, key in keys.items() if get_key_id(key) == key_id}


def get_or_create_key(store: Store) -> bytes:
    """The key for a new run. The caller holds the store's lock."""
    for key in read_keys(store).values():
        return key
    key = secrets.token_hex(32).encode()
    store.write(f"{_DIRECTORY}/{get_key_id(key)}", key)
    return key


def read_provenance(run: Run, *, require_key: bool = True) -> TrainingProvenance:
    """The training provenance of the run's model, with the keys that match patient ids to it."""
    provenance = TrainingProvenance.load(io.BytesIO(run.read(f"model/{FILE}")))
    if not provenance.key_ids:
        return replace(provenance, table=_add_source_scopes(provenance.table, run))
    keys = read_keys(run.store)
    missing = [key_id for key_id in provenance.key_ids if key_id not in keys]
    if require_key and missing:
        raise Refusal(
            f"{run.store.locate(f'{_DIRECTORY}/{missing[0]}')} is missing or damaged, so "
            f"the patients that the run {run.name} has seen can't be recognised. Copy that file "
            "from a backup, or from the store in which the run was made. If the data has none of "
            "those patients, set patient_ids=per_source."
        )
    return replace(provenance, keys=tuple(keys[i] for i in provenance.key_ids if i in keys))


def _add_source_scopes(table: pd.DataFrame, run: Run) -> pd.DataFrame:
    """Links of format version 1 have neither a key nor a scope. The split gives their sources."""
    split = run.read_table("split.parquet")
    sources = dict(zip(split["content_hash"], split["source"], strict=True))
    links = [
        " ".join([text, *(add_scope(link, sources.get(content, "")) for link in text.split())])
        for content, text in zip(table["content_hash"], table["links"], strict=True)
    ]
    return table.assign(links=links)
