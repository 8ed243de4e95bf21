"""`melaflow compare`: which of some published runs to use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from melaflow import events
from melaflow.errors import Refusal
from melaflow.evaluation.comparison import RunResults, build_shared_test_set, compute_comparison
from melaflow.evaluation.comparison_records import Comparison
from melaflow.evaluation.records import Gallery, GalleryCase, Metrics
from melaflow.evaluation.stored import GALLERY_FILE
from melaflow.records import UnreadableRecord
from melaflow.registry.keys import read_provenance
from melaflow.registry.records import ChampionPointer
from melaflow.registry.runs import Run, open_run, read_pointer
from melaflow.report.comparison import ComparisonReport, build_sections
from melaflow.report.recommendation import build_comparison_answer
from melaflow.store import Store, open_store


@dataclass(frozen=True)
class ComparisonResult:
    """`summary` is what `--json` prints."""

    summary: Comparison
    report: ComparisonReport = field(repr=False)
    _galleries: list[Gallery | Run] = field(repr=False)

    @property
    def recommended(self) -> str | None:
        """The run to use. None if no run comes first."""
        return self.summary.recommendation.run

    def to_html(self) -> str:
        # A melanoma on which two runs disagree is a miss of one of them.
        misses: dict[str, GalleryCase] = {}
        for each in self._galleries:
            gallery = each.read_record(Gallery, GALLERY_FILE) if isinstance(each, Run) else each
            misses |= {case.content_hash: case for case in gallery.misses}
        return self.report.render_page(misses)


def compare_runs(
    names: Sequence[str], store_location: str, values: Mapping[str, Any]
) -> ComparisonResult:
    """With `values`, the settings that describe a data set, each run scores that data."""
    is_valid = all(name and isinstance(name, str) for name in names)
    if not is_valid or len(names) < 2 or len(set(names)) < len(names):
        raise Refusal("Name two or more runs, each once. `melaflow runs` lists them.")
    store = open_store(store_location)
    runs = [open_run(store, name) for name in names]
    results = [_read_results(run) for run in runs]
    galleries: list[Gallery | Run] = [run for run in runs if GALLERY_FILE in run.manifest.files]
    settings = None
    if values:
        from melaflow.workflows.evaluate_run import evaluate_runs, parse_data_settings

        parsed = parse_data_settings(values)
        evaluations = [evaluation for evaluation, _ in evaluate_runs(runs, parsed)]
        results = [replace(r, rescored=e) for r, e in zip(results, evaluations, strict=True)]
        settings, galleries = parsed.model_dump(), [each.gallery for each in evaluations]
    pointer, shared = _read_champion(store), build_shared_test_set(results)
    champion, held = (pointer.run, pointer.held) if pointer else (None, False)
    summary = compute_comparison(
        results, shared, champion, held, settings["data"] if settings else []
    )
    answer = build_comparison_answer(summary, results, store_location, settings)
    report = ComparisonReport(list(names), answer, build_sections(summary, results, shared))
    return ComparisonResult(summary, report, galleries)


def _read_results(run: Run) -> RunResults:
    return RunResults(
        run.name,
        run.manifest.published,
        run.read_parameters(),
        run.read_record(Metrics, "metrics.json"),
        run.read_table("split.parquet"),
        run.read_table("predictions.parquet"),
        read_provenance(run, require_key=False),
        run.manifest.decision,
    )


def _read_champion(store: Store) -> ChampionPointer | None:
    try:
        return read_pointer(store)[0]
    except UnreadableRecord as damage:  # Comparing runs helps to choose one for the repair.
        events.emit_note(str(damage))
        return None
