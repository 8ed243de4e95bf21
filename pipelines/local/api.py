"""`melaflow.run` and `melaflow.adapt`, which the commands of those names call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from melaflow.evaluation.records import Metrics
from melaflow.form import AdaptationSettings, Settings
from melaflow.pipelines.local.runner import run_locally
from melaflow.pipelines.local.settings import resolve_local_settings
from melaflow.records import Decision
from melaflow.registry.runs import Run
from melaflow.store import open_store


@dataclass(frozen=True)
class RunResult:
    """A published run. `report` locates its page. `decision` is None unless `promote` was on."""

    run: str
    store: str
    report: str
    metrics: Metrics
    decision: Decision | None


def run_pipeline(
    preset: str | Path | None, values: dict[str, Any], *, adapt: bool = False
) -> RunResult:
    """`values` are settings, in any form that `Settings.normalize_values` takes."""
    settings_class = AdaptationSettings if adapt else Settings
    values = settings_class.normalize_values(values)
    preset = str(preset) if preset else None
    return _publish_run(resolve_local_settings(preset, settings_class, values))


def _publish_run(settings: Settings) -> RunResult:
    published = run_locally(settings)
    store = open_store(settings.store)
    metrics = Run.open(store, published.run).read_record(Metrics, "metrics.json")
    return RunResult(published.run, settings.store, published.report, metrics, published.decision)
