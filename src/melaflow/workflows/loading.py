"""`melaflow.load`: a model from a store, a run's directory or a model directory."""

from pathlib import Path

from melaflow.errors import Refusal
from melaflow.model.scoring import Model
from melaflow.model.storage import load_model
from melaflow.registry import runs
from melaflow.store import open_store
from melaflow.store.interface import MANIFEST_FILE, POINTER_FILE


def open_model(location: str, run_name: str | None = None) -> Model:
    """In a store, `run_name` has the default of `--model`."""
    path = Path(location).expanduser()
    has_runs = (path / "runs").is_dir() or (path / POINTER_FILE).exists()
    if "://" in location or has_runs:
        store = open_store(location if "://" in location else str(path))
        return load_run_model(runs.resolve_run(store, run_name))
    if run_name is not None:
        raise Refusal(f"run={run_name!r} needs a store, and {location} has no runs.")
    directories = (path.resolve(), path.resolve().parent)
    name = next((each.name for each in directories if (each / MANIFEST_FILE).is_file()), None)
    return Model(*load_model(path), name)


def load_run_model(run: runs.Run) -> Model:
    return Model(*load_model(runs.fetch_model(run)), run.name)
