"""Train, evaluate and retrain melanoma classifiers. A research tool, not a medical device."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from melaflow.errors import Refusal

if TYPE_CHECKING:
    from melaflow.model.scoring import Model
    from melaflow.pipelines.local.api import RunResult
    from melaflow.workflows.compare import ComparisonResult
    from melaflow.workflows.evaluate_run import EvaluationResult

__all__ = ["Refusal", "__version__", "adapt", "compare", "evaluate", "load", "run"]
__version__ = "0.2.0"

DEFAULT_STORE = "melaflow-store"


def run(data: Any = None, *, preset: str | Path | None = None, **settings: Any) -> "RunResult":
    """Train, evaluate and publish a model on this machine. `settings` are the run form's."""
    from melaflow.pipelines.local.api import run_pipeline

    return run_pipeline(preset, settings | {"data": data})


def adapt(data: Any = None, *, preset: str | Path | None = None, **settings: Any) -> "RunResult":
    """Fit the run `model` to the labelled images in `data`, and publish the result as a new run."""
    from melaflow.pipelines.local.api import run_pipeline

    return run_pipeline(preset, settings | {"data": data}, adapt=True)


def load(path: str | Path, run: str | None = None) -> "Model":
    """Load the champion or the `run` of a store, or a run's directory, or `model` inside that."""
    from melaflow.workflows.loading import open_model

    return open_model(str(path), run)


def evaluate(
    data: Any, *, model: str | None = None, store: str | Path = DEFAULT_STORE, **settings: Any
) -> "EvaluationResult":
    """Measure the run `model`, by default the champion, on the labelled images in `data`."""
    from melaflow.workflows.evaluate_run import evaluate_run

    return evaluate_run(model, str(store), settings | {"data": data})


def compare(
    *runs: str, data: Any = None, store: str | Path = DEFAULT_STORE, **settings: Any
) -> "ComparisonResult":
    """Choose among `runs`, on their stored test predictions or on the labelled images in `data`."""
    from melaflow.workflows.compare import compare_runs

    return compare_runs(runs, str(store), settings if data is None else settings | {"data": data})
