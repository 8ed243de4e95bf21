"""Deletion of old runs."""

from melaflow.registry.history import recover_history
from melaflow.registry.promotion import list_champions, lock_registry
from melaflow.registry.records import Manifest
from melaflow.registry.runs import list_runs, read_pointer, verify_champion
from melaflow.store import Store


def prune_runs(store: Store, keep: int, *, dry_run: bool = False) -> dict[str, int]:
    """Delete all but the latest `keep` runs and the champions. Returns their sizes by name.

    Former champions stay: a rollback needs them, and so does a run that began under one.
    Nothing is deleted while the champion is missing or damaged, since any run may replace it.
    """
    verify_champion(store)
    # Without runs, taking the lock would create a store at a mistyped location.
    if dry_run or not store.has_directory("runs"):
        return _select_old_runs(store, keep)
    with lock_registry(store) as writer:
        sizes = _select_old_runs(store, keep)
        for name in sizes:
            writer.remove_directory(f"runs/{name}", marker=Manifest.FILE)
    return sizes


def _select_old_runs(store: Store, keep: int) -> dict[str, int]:
    runs = list_runs(store)
    history = recover_history(store, {run.name: run.manifest for run in runs})
    champions = list_champions(read_pointer(store)[0]) | {entry.run for entry in history}
    return {
        run.name: sum(entry.size for entry in store.list_entries(run.get_key("")))
        for run in runs[: max(0, len(runs) - keep)]
        if run.name not in champions
    }
