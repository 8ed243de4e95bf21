"""Finding and reading the runs of a store."""

import hashlib
import io
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from melaflow import events
from melaflow import store as stores
from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.records import JsonModel, NewerFormat, RunParameters, UnreadableRecord
from melaflow.registry.history import had_champion
from melaflow.registry.records import ChampionPointer, Manifest
from melaflow.settings import RunSettings
from melaflow.store import DirectoryStore, Store
from melaflow.version import compute_file_digest

if TYPE_CHECKING:
    import pandas as pd

POD_VARIABLES = ("KFP_POD_NAME", "KUBERNETES_SERVICE_HOST")
"""Environment variables, any of which means that the process is in a Kubernetes pod."""
_READ_THREAD_COUNT = 16  # In a bucket, each manifest is a round trip.


class DamagedPointer(UnreadableRecord):
    """champion.json is invalid, or is missing (`version` is None) from a store that had one."""

    def __init__(self, message: str, version: str | None) -> None:
        super().__init__(message)
        self.version = version


class MissingChampion(UnreadableRecord):
    """champion.json names a run that is not in the store."""


@dataclass(frozen=True)
class Run:
    """A published run. Every read is verified against the checksums in its manifest."""

    store: Store
    name: str
    manifest: Manifest

    @classmethod
    def open(cls, store: Store, name: str) -> "Run":
        """Raises KeyError if there is no such run."""
        key = f"runs/{name}/{Manifest.FILE}"
        return cls(store, name, Manifest.from_bytes(store.read(key), store.locate(key)))

    def get_key(self, file: str) -> str:
        return f"runs/{self.name}/{file}"

    def locate(self, file: str) -> str:
        return self.store.locate(self.get_key(file))

    def read(self, file: str) -> bytes:
        with suppress(KeyError):
            content = self.store.read(self.get_key(file))
            if hashlib.sha256(content).hexdigest() == self.manifest.files[file]:
                return content
        raise UnreadableRecord(
            f"The run {self.name} is damaged: {self.locate(file)} is missing or has changed since "
            "it was published. Restore it from a backup, or use another run."
        )

    def verify_files(self) -> None:
        """Raise UnreadableRecord if any file is missing or doesn't match its checksum."""
        for file in self.manifest.files:
            self.read(file)

    def read_record[Kind: JsonModel](self, kind: type[Kind], file: str) -> Kind:
        return kind.from_bytes(self.read(file), self.locate(file))

    def read_parameters(self) -> RunParameters:
        return self.read_record(RunParameters, "parameters.json")

    def read_table(self, file: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.read_parquet(io.BytesIO(self.read(file)))


def list_run_names(store: Store) -> list[str]:
    paths = (key.split("/") for key in store.list("runs"))
    return [path[1] for path in paths if path[2:] == [Manifest.FILE]]


def list_runs(store: Store, *, quiet: bool = False) -> list[Run]:
    """Oldest first. A run that this release can't read is left out, with a note unless `quiet`."""
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        futures = [pool.submit(Run.open, store, name) for name in list_run_names(store)]
    runs = []
    for future in futures:
        try:
            runs.append(future.result())
        except KeyError:  # pruned concurrently
            continue
        except UnreadableRecord as refusal:
            if not quiet:
                events.emit_note(f"Leaving out a run: {refusal}")
    return sorted(runs, key=lambda run: (run.manifest.published, run.name))


def read_manifests(store: Store) -> dict[str, Manifest]:
    return {run.name: run.manifest for run in list_runs(store, quiet=True)}


def read_pointer(store: Store) -> tuple[ChampionPointer, str] | tuple[None, None]:
    """champion.json and its version, or None twice if the store never had a champion.

    Raises DamagedPointer if the file is invalid, or is missing although it once existed.
    """
    location = store.locate(ChampionPointer.FILE)
    # The history is read first, since a concurrent first promotion writes it after the pointer.
    is_expected = store.exists(ChampionPointer.FILE) or had_champion(store, read_manifests(store))
    try:
        content, version = store.read_versioned(ChampionPointer.FILE)
        return ChampionPointer.from_bytes(content, location), version
    except KeyError:
        if not is_expected:
            return None, None
        cause, damaged_version = "is missing, although a run was promoted", None
    except NewerFormat:
        raise
    except UnreadableRecord:
        cause, damaged_version = "is empty, truncated or invalid", version
    raise DamagedPointer(
        f"The store is damaged: {location} {cause}. Repair it with `melaflow promote RUN`; "
        "`melaflow runs` shows the former champions.",
        damaged_version,
    )


def open_champion(store: Store) -> Run | None:
    pointer, _ = read_pointer(store)
    if pointer is None:
        return None
    try:
        return Run.open(store, pointer.run)
    except KeyError:
        raise MissingChampion(
            f"The champion, {pointer.run}, is missing from {store.location}. Restore it, or "
            "choose another with `melaflow promote RUN`."
        ) from None


def verify_champion(store: Store) -> None:
    """Raise UnreadableRecord if champion.json, or any file of its run, is missing or damaged."""
    if run := open_champion(store):
        try:
            run.verify_files()
        except UnreadableRecord as damage:
            raise UnreadableRecord(
                f"{damage} It is the champion: `melaflow promote RUN` chooses another."
            ) from None


def open_run(store: Store, name: str) -> Run:
    """As `Run.open`, but an unknown `name` raises a Refusal."""
    names = list_run_names(store)
    if name not in names:
        hint = suggest_nearest_name(name, names) or "It has no runs: is --store right?"
        raise Refusal(f"No run {name!r} in {store.location}. {hint}")
    return Run.open(store, name)


def resolve_run(store: Store, name: str | None = None) -> Run:
    """The run `name`. By default the champion, or else the latest run that wasn't rejected."""
    if name:
        run = open_run(store, name)
        try:
            read_pointer(store)
        except UnreadableRecord as damage:  # a named run doesn't depend on the pointer
            events.emit_note(str(damage))
        return run
    if champion := open_champion(store):
        events.emit_note(f"Using the champion, {champion.name}.")
        return champion
    runs = list_runs(store)
    if not runs:
        raise Refusal(f"No runs in {store.location}. Use `melaflow run`, or another --store.")
    eligible = [run for run in runs if run.manifest.verdict != "rejected"]
    if not eligible:
        raise Refusal(
            f"{store.location} has no champion, and the gate rejected every run. To use one "
            f"regardless, name it: --model {runs[-1].name}."
        )
    run = eligible[-1]
    qualifier = "" if run is runs[-1] else " that the gate didn't reject"
    verdict = run.manifest.verdict and f" The gate's verdict on it was: {run.manifest.verdict}."
    events.emit_note(f"There is no champion. Using the latest run{qualifier}, {run.name}.{verdict}")
    return run


def fetch_model(run: Run) -> Path:
    """A local directory with the run's verified model. A download from a bucket is cached."""
    files = {file: sha for file, sha in run.manifest.files.items() if file.startswith("model/")}
    if isinstance(run.store, DirectoryStore):
        copy = DirectoryStore(run.store.get_path(run.get_key("")))
    else:
        entry = hashlib.sha256(json.dumps(files).encode()).hexdigest()
        copy = DirectoryStore(stores.get_local_cache_directory() / "models" / entry)
        copy.write("used", b"")  # prune evicts by an entry's last modification time
    for file, checksum in files.items():
        if not copy.exists(file) or compute_file_digest(copy.get_path(file)) != checksum:
            copy.write(file, run.read(file))  # If `copy` is the run itself, `read` refuses.
    return copy.get_path("model")


def generate_run_name() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def refuse_name_in_use(store: Store, name: str) -> None:
    if name and store.has_directory(f"runs/{name}"):
        raise Refusal(
            f"The run name {name!r} is in use in {store.location}, and runs are never "
            "overwritten. Choose another, or give none to get a unique one."
        )


def check_store(settings: RunSettings) -> Store:
    """The run's store, after checking each precondition of publishing the run in it."""
    store = stores.open_store(settings.store)
    in_pod = any(name in os.environ for name in POD_VARIABLES)
    for setting, target in (("store", store), ("MELAFLOW_CACHE", stores.open_cache_store())):
        if in_pod and isinstance(target, DirectoryStore):
            raise Refusal(
                f"The directory {target.location} would be lost with this pod. "
                f"Set {setting} to s3://bucket/prefix."
            )
        target.check_writable()
    refuse_name_in_use(store, settings.run_name)
    verify_champion(store)
    return store
