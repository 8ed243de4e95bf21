"""The answer of a comparison: which run to use, why, and what to do next."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from melaflow.evaluation.comparison import RunResults
from melaflow.evaluation.comparison_records import AucDifference, Comparison, RunPair
from melaflow.report import formatting
from melaflow.report.answer import (
    Answer,
    Finding,
    Step,
    format_adapt_command,
    format_command,
    list_data_options,
)
from melaflow.report.formatting import format_list
from melaflow.report.tables import MetricCell

_BASES = {
    "held": "it is the champion, chosen by hand and held",
    "gate": "the promotion gate prefers it",
    "auc": "it tells melanomas from other lesions best",
    "target": "the alternative falls short of its target sensitivity",
    "false_alarms": "it meets its target with the fewest false alarms",
    "champion": "it is the champion, and no other run is shown to be better",
}


def build_comparison_answer(
    comparison: Comparison, runs: list[RunResults], store: str, settings: Mapping[str, Any] | None
) -> Answer:
    """`settings` describes the data of `--data`."""
    choice = comparison.recommendation
    # With many runs, only the pairs that bear on the choice. A section has them all.
    pairs = [pair for pair in comparison.pairs if choice.run in (None, pair.run, pair.baseline)]
    findings = []
    for run in comparison.runs:
        if run.target_status == "short" and run.metrics:
            metrics = run.by_source.get(comparison.deciding_source, run.metrics)
            target = formatting.format_percent(run.target_sensitivity or 0)
            share = formatting.format_share(metrics, "sensitivity")
            text = f"{run.run} falls short of its {target} target: it catches {share} of melanomas."
            findings.append(Finding(text, "bad"))
        elif run.short_sources:
            sources = format_list(run.short_sources)
            findings.append(Finding(f"{run.run} falls short of its target on {sources}."))
        if run.decision and run.is_rejected:
            findings.append(Finding(f"The gate rejected {run.run}. {run.decision.reason}"))
    if comparison.champion and comparison.champion not in (run.name for run in runs):
        text = f"The champion, {comparison.champion}, is not among these runs."
        findings.append(Finding(text, "neutral"))
    names_by_caveat = defaultdict(list)
    for results in runs:
        for text in formatting.list_caveats(results.metrics):
            names_by_caveat[text].append(results.name)
    findings += [Finding(f"{text} ({', '.join(names)})") for text, names in names_by_caveat.items()]
    is_decided = choice.run and not _lacks_evidence(comparison)
    return Answer(
        _format_headline(comparison),
        "bad" if _list_short_candidates(comparison) else "good" if is_decided else "warn",
        [
            text
            for p in pairs
            for text in (_describe_pair(p, comparison), _describe_flags(p))
            if text
        ],
        findings,
        _list_steps(comparison, runs, store, settings),
    )


def build_difference_cell(aucs: AucDifference) -> MetricCell:
    return MetricCell(aucs.difference, aucs.interval, signed=True)


def _list_short_candidates(comparison: Comparison) -> list[str]:
    names = comparison.recommendation.candidates
    return [name for name in names if comparison.get_run(name).target_status == "short"]


def _lacks_evidence(comparison: Comparison) -> bool:
    has_aucs = any(pair.auc for pair in comparison.pairs)
    return comparison.recommendation.basis in ("champion", "tie") and not has_aucs


def _format_headline(comparison: Comparison) -> str:
    choice = comparison.recommendation
    if choice.basis == "rejected":
        if all(run.is_rejected for run in comparison.runs):
            return "Use none of these runs: the gate rejected each one."
        return "Use none of these runs: the gate rejected the best of them."
    if _lacks_evidence(comparison):
        standing = f" The champion stays {choice.run}." if choice.run else ""
        return f"These runs can't be ranked: too few test images are new to them.{standing}"
    if choice.run is None:
        short = _list_short_candidates(comparison)
        shortfall = f" Short of the target sensitivity: {format_list(short)}." if short else ""
        return f"No clear winner between {format_list(choice.candidates)}.{shortfall}"
    if _list_short_candidates(comparison):
        return f"{choice.run} comes first, but falls short of its target sensitivity."
    action = "Keep" if choice.run == comparison.champion else "Use"
    where = " on this data" if comparison.data else " on the adaptation's data" * comparison.adapted
    return f"{action} {choice.run}{where}: {_BASES[choice.basis]}."


def _describe_pair(pair: RunPair, comparison: Comparison) -> str:
    run, baseline, source = pair.run, pair.baseline, comparison.deciding_source
    scope = f" on {source}" if source else " within sources" * (comparison.source_count > 1)
    if pair.adapted and pair.differences:
        changes = (
            f"{title} by {MetricCell.from_estimates(pair.differences, title.lower(), signed=True)}"
            for title in ("sensitivity", "specificity", "AUC")
        )
        return f"On the images of {run}, adapting {baseline} changed {format_list(changes)}."
    if pair.auc is None:
        if not pair.images:
            return f"No test image is new to both {baseline} and {run}."
        return f"Too few cases to tell {run} from {baseline}{scope}."
    difference = build_difference_cell(pair.auc)
    if pair.leader is None:
        return f"The AUC of {run}{scope} is within noise of {baseline}: {difference}."
    if pair.worse_on:
        return (
            f"Neither {run} nor {baseline} is better: {pair.leader} leads on average, but is worse "
            f"on {format_list(pair.worse_on)}."
        )
    direction = "higher" if pair.leader == run else "lower"
    return f"{run} has a {direction} AUC than {baseline}{scope}: {difference}."


def _describe_flags(pair: RunPair) -> str:
    """The net changes at the runs' own thresholds, or "" if there are none."""
    changes = {
        "missed melanoma": pair.now_missed - pair.now_caught,
        "false alarm": pair.new_false_alarms - pair.false_alarms_gone,
    }
    counts = [
        formatting.format_count(abs(change), f"{'more' if change > 0 else 'fewer'} {noun}")
        for noun, change in changes.items()
        if change
    ]
    return f"At its threshold, {pair.run} has {format_list(counts)}." if counts else ""


def _list_steps(
    comparison: Comparison, runs: list[RunResults], store: str, settings: Mapping[str, Any] | None
) -> list[Step]:
    choice, champion = comparison.recommendation, comparison.champion
    names = [run.name for run in runs]
    data_options = list_data_options(settings) if settings else []
    if short := _list_short_candidates(comparison):
        if not settings:
            return [Step(f"The report of {short[0]} shows what a lower threshold would cost.")]
        command = format_adapt_command(store, short[0], settings)
        return [Step(f"Adapt {short[0]} and its threshold to this data before using it:", command)]
    steps = []
    if choice.run and choice.run != champion:
        [chosen] = (run for run in runs if run.name == choice.run)
        # Only a champion that it challenged has figures for an adapted run's images.
        is_challenger = chosen.decision and chosen.decision.champion == champion
        if champion and champion not in names and (is_challenger or not comparison.adapted):
            command = format_command(store, "compare", champion, choice.run, *data_options)
            steps.append(Step("Before replacing the champion, compare with it:", command))
        elif chosen.parameters.settings.get("split_by") != "image":
            release = [] if comparison.held else ["--release"]
            command = format_command(store, "promote", choice.run, *release)
            steps.append(Step("To make it the champion, without the gate:", command))
    for pair in comparison.pairs if choice.basis == "target" else ():
        if pair.leader and pair.leader != choice.run and choice.run in (pair.run, pair.baseline):
            text = f"{pair.leader} has the higher AUC, so it may do better with another threshold"
            if settings:
                steps.append(Step(f"{text}:", format_adapt_command(store, pair.leader, settings)))
            else:
                steps.append(Step(f"{text}."))
    if not settings:
        command = format_command(store, "compare", *names, "--data", "SOURCE")
        steps.append(
            Step("Compare them on labelled images of your own that none has seen:", command)
        )
    elif choice.run is None:
        steps.append(Step("Label more melanomas, then compare again."))
    return steps
