"""Backup and recovery of the promotion history, against the loss of champion.json."""

import re
from contextlib import suppress
from functools import partial

from melaflow.records import UnreadableRecord
from melaflow.registry.records import ChampionPointer, Manifest, Promotion
from melaflow.store import DirectoryStore, Store
from melaflow.store.interface import PRIVATE

BACKUP_KEY = f"{PRIVATE}/promotions.json"
# melaflow 0.1 created this lock file in a directory store only to write champion.json.
_LEGACY_LOCK_KEY = f"{PRIVATE}/swap"


def back_up_history(store: Store, pointer: ChampionPointer) -> None:
    """Add the entries of `pointer` to the backup, which is append-only. Needs the store's lock."""
    saved = _read_history(store, BACKUP_KEY)
    if new_entries := [entry for entry in pointer.history if entry not in saved]:
        backup = pointer.model_copy(update={"history": saved + new_entries})
        store.write(BACKUP_KEY, backup.to_bytes())


def clear_history(store: Store) -> None:
    """For a store without runs or champion.json, which counts as new. Needs the store's lock."""
    for key in filter(store.exists, (BACKUP_KEY, _LEGACY_LOCK_KEY)):
        store.delete(key)


def had_champion(store: Store, manifests: dict[str, Manifest]) -> bool:
    """Whether champion.json was ever written. `manifests` is by run name, oldest first."""
    if not manifests:
        return False
    *earlier, latest = manifests.values()
    if (
        store.exists(BACKUP_KEY)
        or any(each.decision and each.decision.champion for each in manifests.values())
        # Every writer completes a pending promotion first, so only the latest run can have one.
        or any(each.verdict == "promoted" for each in earlier)
    ):
        return True
    if not isinstance(store, DirectoryStore) or not store.exists(_LEGACY_LOCK_KEY):
        return False
    # A writer that was killed while it held that lock left its temporary file.
    is_pending = latest.verdict == "promoted" and any(store.root.glob(f"{PRIVATE}-*"))
    return not is_pending


def recover_history(store: Store, manifests: dict[str, Manifest]) -> list[Promotion]:
    """At least one entry for each run that the backup, a decision or champion.json names."""
    inferred = []
    for name, manifest in manifests.items():
        decision = manifest.decision
        create_entry = partial(Promotion, action="promoted", time=manifest.published)
        if decision and decision.champion:
            reason = f"Recovered: it was the champion when {name} was published."
            inferred.append(create_entry(run=decision.champion, reason=reason))
        if decision and decision.verdict == "promoted":
            inferred.append(create_entry(run=name, reason=decision.reason))
    history = _read_history(store, BACKUP_KEY)
    for entry in (*inferred, *_read_history(store, ChampionPointer.FILE)):
        if all(entry.run != known.run for known in history):
            history.append(entry)
    return sorted(history, key=lambda entry: entry.time)


def _read_history(store: Store, key: str) -> list[Promotion]:
    """The history in the file `key`. From a truncated file, an entry for each run that it names."""
    try:
        content = store.read(key)
    except KeyError:
        return []
    with suppress(UnreadableRecord):
        return ChampionPointer.from_bytes(content, store.locate(key)).history
    names = re.findall(r'"run":\s*"([^"\\]+)"', content.decode(errors="replace"))
    reason = f"Recovered from a damaged {key}."
    return [Promotion(run=name, action="promoted", reason=reason) for name in dict.fromkeys(names)]
