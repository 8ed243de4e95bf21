"""Updates of the champion pointer, and the lock that every writer of runs holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from melaflow import events
from melaflow.errors import Refusal
from melaflow.registry import runs
from melaflow.registry.history import back_up_history, clear_history, recover_history
from melaflow.registry.records import ChampionPointer, Promotion
from melaflow.registry.runs import DamagedPointer, read_pointer
from melaflow.settings import refuse_promotion_by_image
from melaflow.store import Store, Writer


@contextmanager
def lock_registry(store: Store) -> Iterator[Writer]:
    """Hold the store's lock, so that the champion can't change between decision and promotion.

    A run that passed the gate becomes champion as the block ends. If its publisher was killed
    before that, the next writer completes the promotion first, to match the run's report.
    """
    with store.lock() as writer:
        _complete_pending_writes(store)
        yield writer
        _complete_pending_writes(store)


def list_champions(pointer: ChampionPointer | None) -> set[str]:
    """The champion and every former one."""
    return {pointer.run, *(entry.run for entry in pointer.history)} if pointer else set()


def _complete_pending_writes(store: Store) -> None:
    """Bring the history's backup up to date, and promote the latest run if it passed the gate."""
    pointer, version = read_pointer(store)
    if pointer:
        back_up_history(store, pointer)
    elif not runs.list_run_names(store):
        clear_history(store)
    for latest in runs.list_runs(store)[-1:]:
        decision = latest.manifest.decision
        if (
            decision
            and decision.verdict == "promoted"
            and decision.champion == (pointer.run if pointer else None)
            and latest.name not in list_champions(pointer)
            and not (pointer and pointer.held)
        ):
            entry = Promotion(run=latest.name, action="promoted", reason=decision.reason)
            _write_pointer(store, [*(pointer.history if pointer else []), entry], version)


def _write_pointer(store: Store, history: list[Promotion], version: str | None) -> None:
    """Point champion.json, which must still be at `version`, to the last entry of `history`."""
    latest = history[-1]
    pointer = ChampionPointer(run=latest.run, held=latest.action == "held", history=history)
    # A backup without champion.json means damage, so the first backup follows the first pointer.
    if version is not None:
        back_up_history(store, pointer)
    key, content = ChampionPointer.FILE, pointer.to_bytes()
    # After a lost response the write is retried, and the retry reports a version conflict.
    if not store.compare_and_swap(key, content, version) and store.read(key) != content:
        raise Refusal(f"{store.locate(key)} was changed concurrently. Run the command again.")
    if version is None:
        back_up_history(store, pointer)


def promote_run(store: Store, name: str) -> None:
    """Make a run the champion without the gate, and hold it there until `release_hold`.

    A missing or damaged champion.json is rebuilt, with the history that can be recovered.
    """
    run = runs.open_run(store, name)
    refuse_promotion_by_image(run.read_parameters().settings["split_by"])
    with store.lock():
        run.verify_files()
        with suppress(DamagedPointer):
            _complete_pending_writes(store)
        try:
            pointer, version = read_pointer(store)
            history = pointer.history if pointer else []
        except DamagedPointer as damage:
            history, version = recover_history(store, runs.read_manifests(store)), damage.version
            names = ", ".join(dict.fromkeys(entry.run for entry in history)) or "unknown"
            location = store.locate(ChampionPointer.FILE)
            events.emit_note(f"Rebuilding {location}. Former champions: {names}.")
        entry = Promotion(run=name, action="held", reason="Chosen by hand.")
        _write_pointer(store, [*history, entry], version)


def release_hold(store: Store) -> str:
    """Let runs replace the champion again. Returns its name."""
    if read_pointer(store)[0] is None:
        raise Refusal(f"{store.location} has no champion to release.")
    with lock_registry(store):
        pointer, version = read_pointer(store)
        assert pointer
        if pointer.held:
            entry = Promotion(run=pointer.run, action="released", reason="Released by hand.")
            _write_pointer(store, [*pointer.history, entry], version)
    return pointer.run
