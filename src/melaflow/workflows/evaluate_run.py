"""`melaflow evaluate`: a published run's model on other labelled data."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

import melaflow
from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.quotas import check_grouped
from melaflow.dataset.summary import DataSummary
from melaflow.errors import Refusal
from melaflow.evaluation.records import Metrics
from melaflow.evaluation.stored import Evaluation
from melaflow.form import Settings
from melaflow.registry import keys, runs
from melaflow.report.answer import DATA_SETTINGS, Answer
from melaflow.report.run import render_evaluation
from melaflow.report.verdict import build_evaluation_answer
from melaflow.settings import DataSettings, IngestSettings, SplitSettings
from melaflow.sources.links import SCOPED_KINDS
from melaflow.sources.listing import scan_sources
from melaflow.store import open_store
from melaflow.workflows.evaluate import NoUnseenImages, evaluate_unseen

_SCORE_COLUMNS = [
    *("image_id", "label", "diagnosis", "source"),
    *("probability", "flagged", "unfamiliar"),
]


@dataclass(frozen=True)
class EvaluationResult:
    """`answer` is the verdict in words, with the next steps."""

    run: str
    answer: Answer
    _evaluation: Evaluation = field(repr=False)
    _data: DataSummary = field(repr=False)

    @property
    def metrics(self) -> Metrics:
        return self._evaluation.metrics

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each image that the metrics count."""
        scores = self._evaluation.get_scored_cases()[_SCORE_COLUMNS].reset_index(drop=True)
        return scores.assign(run=self.run, threshold=self.metrics.final.threshold)

    def to_html(self) -> str:
        return render_evaluation(self._evaluation, self.run, self._data, self.answer)


def evaluate_run(name: str | None, store: str, values: Mapping[str, Any]) -> EvaluationResult:
    """`values` are the settings that describe the data."""
    settings = parse_data_settings(values)
    run = runs.resolve_run(open_store(store), name)
    home = run.read_record(Metrics, "metrics.json").headline
    [(evaluation, data)] = evaluate_runs([run], settings)
    evaluation.metrics.run, evaluation.metrics.home = run.name, home
    answer = build_evaluation_answer(evaluation.metrics, run.name, store, settings.model_dump())
    return EvaluationResult(run.name, answer, evaluation, data)


def parse_data_settings(values: Mapping[str, Any]) -> Settings:
    if not values.get("data"):
        raise Refusal("Name the labelled images with --data SOURCE.")
    if unused := sorted(values.keys() - DATA_SETTINGS):
        raise Refusal(f"{unused[0]} is not a setting for reading data: {', '.join(DATA_SETTINGS)}.")
    return Settings.parse(Settings.normalize_values(values))


def evaluate_runs(
    published: list[runs.Run], settings: Settings
) -> list[tuple[Evaluation, DataSummary]]:
    """Each run's model on `settings.data`, which is ingested once for each image size."""
    listing = scan_sources(settings.select_settings(DataSettings))
    check_grouped(listing.summary, settings.select_settings(SplitSettings))
    has_ids = any(link.startswith(SCOPED_KINDS) for r in listing.records for link in r.links)
    require_key = has_ids and settings.patient_ids != "per_source"
    provenances = [keys.read_provenance(run, require_key=require_key) for run in published]
    results = []
    with tempfile.TemporaryDirectory(prefix="melaflow-") as directory:
        for run, seen in zip(published, provenances, strict=True):
            model = melaflow.load(runs.fetch_model(run))
            dataset = Path(directory, str(model.image_size))
            if not dataset.exists():
                ingest_listing(listing, IngestSettings(image_size=model.image_size), dataset)
            try:
                results.append(evaluate_unseen(model, dataset, seen, settings.patient_ids))
            except NoUnseenImages as refusal:
                raise Refusal(f"{run.name}: {refusal}") from None
    return results
