"""Compares every pair of runs, from their predictions.

Images are matched by content hash, since ids can be changed or reused between runs.
"""

from dataclasses import dataclass
from datetime import datetime
from itertools import combinations
from typing import Any

import pandas as pd

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.evaluation import bootstrap, stratified, summary
from melaflow.evaluation.comparison_records import (
    AucDifference,
    ComparedRun,
    Comparison,
    DataChange,
    Disagreement,
    RunPair,
)
from melaflow.evaluation.recommendation import recommend_run
from melaflow.evaluation.records import Metrics, SubgroupMetrics
from melaflow.evaluation.stored import Evaluation
from melaflow.evaluation.stratified import AucComparison, AucComparisons
from melaflow.evaluation.target import assess_target, list_short_sources
from melaflow.records import AucFigures, Decision, RunParameters
from melaflow.settings import GateSettings

_SCORE_COLUMNS = ["probability", "flagged"]


@dataclass(frozen=True)
class RunResults:
    """A stored run's files. With `rescored`, that evaluation replaces its test predictions."""

    name: str
    published: datetime
    parameters: RunParameters
    metrics: Metrics
    split: pd.DataFrame
    predictions: pd.DataFrame
    provenance: TrainingProvenance
    decision: Decision | None
    rescored: Evaluation | None = None

    def is_adapted_from(self, run: "RunResults") -> bool:
        """A later run of that name isn't the parent: a pruned run's name can be used again."""
        return self.parameters.parent == run.name and run.published < self.published

    def get_scores(self) -> pd.DataFrame:
        """The final model's cases with its probability and flag, indexed by content hash."""
        cases, predictions = self.split, self.predictions
        if self.rescored:
            cases, predictions = self.rescored.cases, self.rescored.predictions
        final = predictions[predictions["model"] == "final"]
        scores = cases.merge(final[["image_id", *_SCORE_COLUMNS]], on="image_id")
        return _index_by_hash(scores.assign(has_mask=False))  # Comparisons don't use masks.


@dataclass(frozen=True)
class SharedTestSet:
    """The images that all of some runs scored, and that none of them has seen.

    `scored` has, for each run, the same cases in the same order, with that run's probability and
    flag. Labels, groups and sources are those of the newest run, as in the gate.
    """

    scored: dict[str, pd.DataFrame]
    left_out_as_seen: int


def build_shared_test_set(runs: list[RunResults]) -> SharedTestSet:
    scores, newest = {run.name: run.get_scores() for run in runs}, _get_newest(runs)
    shared = pd.Index(sorted(set.intersection(*(set(rows.index) for rows in scores.values()))))
    if newest.rescored:  # Each evaluation has left out what its own model has seen.
        seen_count = newest.rescored.metrics.left_out_as_seen or 0
        seen_count += len(scores[newest.name]) - len(shared)
    else:
        # One run's data can link an image to a lesion or patient that another run trained on.
        rows = pd.concat(run.split for run in runs)
        # An adapted run has seen its images, but its predictions for them are cross-validated.
        tables = [run.provenance.table for run in runs if not run.metrics.adaptation]
        seen_hashes = rows["content_hash"][:0]
        if tables:
            overlap = TrainingProvenance.from_tables(*tables).find_overlap(rows)
            seen_hashes = rows["content_hash"][overlap]
        is_seen = shared.isin(seen_hashes)
        shared, seen_count = shared[~is_seen], int(is_seen.sum())
    cases = scores[newest.name].loc[shared].drop(columns=_SCORE_COLUMNS)
    scored = {name: cases.join(rows[_SCORE_COLUMNS]) for name, rows in scores.items()}
    return SharedTestSet(scored, seen_count)


def compute_comparison(
    runs: list[RunResults], shared: SharedTestSet, champion: str | None, held: bool, data: list[str]
) -> Comparison:
    """`shared` is that of all `runs`. The gate settings are those of the newest run."""
    newest = _get_newest(runs)
    values, fields = newest.parameters.settings, GateSettings.get_form_fields()
    sources = set((newest.rescored.cases if newest.rescored else newest.split)["source"])
    values = {name: values[name] for name in values if name in fields}
    if data and values.get("deciding_source") not in sources:
        values["deciding_source"] = ""
    settings = GateSettings.parse(values)
    pair_sets = {
        (baseline.name, run.name): build_shared_test_set([baseline, run]) if runs[2:] else shared
        for baseline, run in combinations(runs, 2)
    }
    pairs = [
        _compare_pair(baseline, run, pair_sets[baseline.name, run.name], settings)
        for baseline, run in combinations(runs, 2)
    ]
    adaptations = {} if data else _get_adaptation_metrics(runs)
    compared = [
        _summarize_run(run, shared.scored[run.name], adaptations.get(run.name), settings)
        for run in runs
    ]
    is_other_data = bool(data or adaptations)
    return Comparison(
        recommendation=recommend_run(compared, pairs, champion, held, is_other_data),
        adapted=bool(adaptations),
        champion=champion,
        held=held,
        data=data,
        deciding_source=settings.deciding_source,
        source_count=len(sources),
        left_out_as_seen=shared.left_out_as_seen,
        runs=compared,
        pairs=pairs,
        differing_parameters=_find_differing_parameters(runs),
        data_changes={
            run.name: {kind: len(rows) for kind, rows in find_data_changes(runs[0], run).items()}
            for run in runs[1:]
        },
        disagreements=_find_disagreements(list(pair_sets.values())),
    )


def find_data_changes(first: RunResults, later: RunResults) -> dict[DataChange, pd.Series]:
    """For each kind of change, the ids of its images, indexed by content hash."""
    old, new = _index_by_hash(first.split), _index_by_hash(later.split)
    common = new.index.intersection(old.index)
    added, removed, old, new = new.drop(common), old.drop(common), old.loc[common], new.loc[common]
    return {
        "added": added["image_id"],
        "removed": removed["image_id"],
        "relabelled": new["image_id"][new["label"] != old["label"]],
        "in another split": new["image_id"][new["split"].astype(str) != old["split"].astype(str)],
    }


def _get_adaptation_metrics(runs: list[RunResults]) -> dict[str, SubgroupMetrics]:
    """Each run's metrics, if the runs are one parent and its adaptations to one data set."""
    adapted = [run for run in runs if run.metrics.adaptation]
    parents = [run for run in runs if not run.metrics.adaptation]
    origins = {(run.parameters.parent, run.parameters.data_fingerprint) for run in adapted}
    if len(origins) != 1 or len(parents) != 1:
        return {}
    if not all(run.is_adapted_from(parents[0]) for run in adapted):
        return {}
    first = adapted[0].metrics
    assert first.adaptation
    before = first.overall.model_copy(update=dict(first.adaptation.before))
    return {first.adaptation.parent: before} | {run.name: run.metrics.overall for run in adapted}


def _summarize_run(
    run: RunResults, rows: pd.DataFrame, stored: SubgroupMetrics | None, settings: GateSettings
) -> ComparedRun:
    model, metrics, by_source = run.metrics.model, stored, {}
    if stored is None and not rows.empty:
        metrics = summary.compute_subgroup_metrics(rows)
        by_source = summary.compute_metrics_by_source(rows)
    deciding = by_source.get(settings.deciding_source, metrics)
    return ComparedRun(
        run=run.name,
        published=run.published,
        decision=run.decision,
        threshold=run.metrics.final.threshold,
        target_sensitivity=model.target_sensitivity if model.calibrated else None,
        target_status=assess_target(deciding, model) if deciding else None,
        short_sources=list_short_sources(by_source, model),
        metrics=metrics,
        by_source=by_source,
    )


def _compare_pair(
    baseline: RunResults, run: RunResults, shared: SharedTestSet, settings: GateSettings
) -> RunPair:
    for child, parent in ((run, baseline), (baseline, run)):
        if not run.rescored and child.is_adapted_from(parent):
            return _compare_with_parent(child)
    old, new = shared.scored.values()
    flips = new[new["flagged"] != old["flagged"]].value_counts(["label", "flagged"])
    pair = RunPair(
        run=run.name,
        baseline=baseline.name,
        images=len(new),
        differences=None,
        auc=None,
        leader=None,
        now_caught=flips.get((1, True), 0),
        now_missed=flips.get((1, False), 0),
        new_false_alarms=flips.get((0, True), 0),
        false_alarms_gone=flips.get((0, False), 0),
    )
    if source := settings.deciding_source:
        old, new = old[old["source"] == source], new[new["source"] == source]
    if not new.empty:
        draws = map(bootstrap.resample_model, (new, old))
        group_count = bootstrap.count_minority_groups(new)
        pair.differences = bootstrap.summarize_difference(next(draws), next(draws), group_count)
    aucs = None if run.rescored else _find_gate_comparison(baseline, run)
    if aucs := aucs or _compare_within_sources(old, new):
        overall, by_source = aucs
        pair.auc = _build_difference(overall)
        pair.by_source = {name: _build_difference(each) for name, each in by_source.items()}
        pair.leader = _find_leader(pair)
        if pair.leader:
            pair.worse_on = [
                name
                for name, each in by_source.items()
                if (each if pair.leader == run.name else each.swap_models()).is_regression(settings)
            ]
    return pair


def _compare_with_parent(run: RunResults) -> RunPair:
    """From the figures that `adapt` stored, since the parent has no predictions for its images."""
    adaptation = run.metrics.adaptation
    assert adaptation
    interval = adaptation.difference.intervals["auc"]
    pair = RunPair(
        run=run.name,
        baseline=adaptation.parent,
        images=run.metrics.images,
        adapted=True,
        differences=adaptation.difference,
        auc=None,
        leader=None,
    )
    if interval:
        pair.auc = AucDifference(
            auc=run.metrics.final["auc"],
            baseline_auc=adaptation.before["auc"],
            difference=adaptation.difference["auc"],
            interval=interval,
        )
        # This AUC is pooled, so it ranks the runs only if there is one source. If only the
        # calibration is new, any difference comes from pooling the folds' calibrations.
        if run.split["source"].nunique() == 1 and adaptation.choice in ("refit", "fine_tune"):
            pair.leader = _find_leader(pair)
    return pair


def _find_leader(pair: RunPair) -> str | None:
    low, high = pair.auc.interval if pair.auc else (0, 0)
    return pair.run if low > 0 else pair.baseline if high < 0 else None


def _build_difference(aucs: AucComparison) -> AucDifference:
    return AucDifference.model_validate(aucs, from_attributes=True)


def _find_gate_comparison(first: RunResults, later: RunResults) -> AucComparisons | None:
    """`later` against `first` as the gate measured it, if one of them challenged the other.

    That includes the challenger's new test images, which the gate had the champion score.
    """
    for challenger, champion in ((later, first), (first, later)):
        decision = challenger.decision
        if decision and decision.champion == champion.name and decision.by_source is not None:
            stored = {"": AucFigures(**dict(decision)), **decision.by_source}
            comparisons = {
                name: AucComparison(row.challenger_auc, row.champion_auc, row.interval, row.groups)
                for name, row in stored.items()
            }
            if challenger is first:
                comparisons = {name: aucs.swap_models() for name, aucs in comparisons.items()}
            overall = comparisons.pop("")
            return (overall, comparisons) if overall.group_count >= MIN_GROUPS else None
    return None


def _compare_within_sources(baseline: pd.DataFrame, rows: pd.DataFrame) -> AucComparisons | None:
    """The gate's statistic. None without enough groups."""
    rows = stratified.select_comparable(rows)
    if bootstrap.count_minority_groups(rows) < MIN_GROUPS:
        return None
    return stratified.compare_aucs(rows, rows["probability"], baseline["probability"][rows.index])


def _find_disagreements(pair_sets: list[SharedTestSet]) -> list[Disagreement]:
    """Over all pairs. Melanomas first, and within a class by descending range of probability."""
    scores = pd.concat(
        rows.assign(run=name) for shared in pair_sets for name, rows in shared.scored.items()
    ).drop_duplicates(["content_hash", "run"])
    by_image = scores.groupby("content_hash")
    # The runs of different pairs can have different labels. Either one's melanoma counts.
    scores = scores.assign(label=by_image["label"].transform("max").to_numpy())
    scores = scores[(by_image["flagged"].transform("nunique") > 1).to_numpy()]
    found: dict[str, Disagreement] = {}
    for row in scores.to_dict("records"):
        identity = {key: row[key] for key in ("image_id", "content_hash", "label", "source")}
        entry = found.setdefault(
            row["content_hash"], Disagreement(**identity, probability={}, flagged={})
        )
        entry.probability[row["run"]], entry.flagged[row["run"]] = map(row.get, _SCORE_COLUMNS)
    return sorted(
        found.values(),
        key=lambda e: (-e.label, min(e.probability.values()) - max(e.probability.values())),
    )


def _find_differing_parameters(runs: list[RunResults]) -> dict[str, list[Any]]:
    """The settings and versions that are not the same in all runs, with None where absent."""
    by_run = [
        run.parameters.settings
        | {f"{name} version": version for name, version in run.parameters.versions.items()}
        for run in runs
    ]
    names = dict.fromkeys(name for values in by_run for name in values if name != "run_name")
    if any(run.parameters.parent for run in runs):  # `adapt` has another form.
        names = {name: None for name in names if all(name in values for values in by_run)}
    by_name = {name: [values.get(name) for values in by_run] for name in names}
    return {name: values for name, values in by_name.items() if values != values[:1] * len(runs)}


def _get_newest(runs: list[RunResults]) -> RunResults:
    return max(runs, key=lambda run: run.published)


def _index_by_hash(split: pd.DataFrame) -> pd.DataFrame:
    distinct = split.sort_values("image_id").drop_duplicates("content_hash")
    return distinct.set_index(distinct["content_hash"].rename(None))
