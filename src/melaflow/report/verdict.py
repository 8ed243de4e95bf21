"""The answer for one model: whether it meets its target, where it doesn't, and what to do next."""

import shlex
from collections.abc import Mapping
from typing import Any

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.evaluation.records import Metrics, SubgroupMetrics
from melaflow.evaluation.target import assess_target, list_short_sources
from melaflow.records import Decision
from melaflow.report import formatting
from melaflow.report.answer import Answer, Finding, Step, Tone, format_adapt_command, format_command
from melaflow.report.drift import describe_drift
from melaflow.report.formatting import format_false_alarm_rate, format_list, format_share
from melaflow.settings import ExternalSettings, GateSettings

_DECISIONS: dict[str, tuple[str, Tone]] = {
    "promoted": ("Promoted: it became the champion.", "good"),
    "rejected": ("Rejected: it did not become the champion.", "bad"),
    "held": ("Held back: it did not become the champion.", "warn"),
    "inconclusive": ("Inconclusive: it did not become the champion.", "warn"),
}
_MIN_SPECIFICITY = GateSettings().min_specificity
_MAX_UNFAMILIAR_SHARE = 0.2


def format_headline(metrics: Metrics, scope: str = "") -> str:
    """Whether the sensitivity meets its target, and at what cost. `scope` names the data."""
    headline, status = metrics.headline, assess_target(metrics.headline, metrics.model)
    where = f" on {metrics.headline_source}" if metrics.headline_source else ""
    where += f" {scope}" if scope else ""
    if not headline.melanomas:
        return f"No verdict{where}: none of these images shows a melanoma."
    target = f"{formatting.format_percent(metrics.model.target_sensitivity)} target{where}"
    opening = {
        "met": f"Meets its {target}",
        "within_noise": f"Under its {target}, within noise",
        "short": f"Falls short of its {target}",
        "too_few_melanomas": f"Too few melanomas to check its {target}",
        "no_target": f"Uncalibrated, so it has no target{where}",
    }[status]
    if status != "short" and (sources := _list_short_sources(metrics)):
        opening += f", but falls short on {format_list(sources)}. Overall,"
    elif status == "met" and _flags_most_images(headline):
        opening += ", but only by flagging most images:"
    else:
        opening += ":"
    result = f"{opening} it catches {headline['sensitivity']:.1%} of melanomas"
    if headline["specificity"] is not None:
        rate = format_false_alarm_rate(headline["specificity"])
        result += f", at {rate} false alarm{'s' * (rate != '1')} per 100 other images"
    return f"{result}."


def build_run_answer(
    metrics: Metrics,
    run: str,
    settings: Mapping[str, Any],
    decision: Decision | None,
    champion: str | None,
) -> Answer:
    """`champion` is the store's champion before this run."""
    store = settings["store"]
    answer = _build_answer(metrics)
    answer.findings.append(_describe_decision(decision, champion))
    if assess_target(metrics.headline, metrics.model) == "short":
        text = (
            "Add labelled melanomas, or lower the threshold: repeat this run's command with a "
            "higher target_sensitivity, which trains nothing while the steps are cached."
        )
        answer.steps.append(Step(text))
    elif sources := _list_short_sources(metrics):
        text = f"To set the threshold for {sources[0]}, repeat this run's command with:"
        answer.steps.append(Step(text, shlex.join(["-p", f"deciding_source={sources[0]}"])))
    if isinstance(external := metrics.external, Metrics):
        headline = format_headline(external, "in the external data")
        if external.drift and _has_drift(external):
            headline += f" {describe_drift(external.drift)}"
        answer.findings.append(Finding(headline, _select_tone(external)))
        if _needs_adaptation(external, metrics.headline):
            data = {name: settings[name] for name in ExternalSettings.SHARED if name in settings}
            data["data"] = settings.get("external_data", [])
            answer.steps.append(_build_adapt_step(run, store, data, "the external data"))
    if metrics.adaptation:
        answer.steps.append(_build_predict_step(run, store))
        if champion != metrics.adaptation.parent:  # No other run has figures for its images.
            champion = None
    answer.steps.extend(_list_promotion_steps(run, store, decision, champion))
    if not answer.steps:
        text = "These figures hold for data like its own. Before using it elsewhere, test it there:"
        command = format_command(store, "evaluate", "--model", run, "--data", "SOURCE")
        answer.steps.append(Step(text, command))
    return answer


def build_evaluation_answer(
    metrics: Metrics, run: str, store: str, settings: Mapping[str, Any]
) -> Answer:
    """For a published model on the other data that `settings` describes."""
    answer = _build_answer(metrics)
    if _needs_adaptation(metrics, metrics.home):
        answer.steps.append(_build_adapt_step(run, store, settings, "images like these"))
    elif assess_target(metrics.headline, metrics.model) in ("too_few_melanomas", "within_noise"):
        answer.steps.append(Step("Evaluate it on more labelled melanomas before relying on it."))
    else:
        answer.steps.append(_build_predict_step(run, store))
    return answer


def _build_answer(metrics: Metrics) -> Answer:
    headline, reasons = metrics.headline, [formatting.format_verdict(metrics)]
    if interval := headline.intervals.get("sensitivity"):
        reasons.append("The 95% interval of its sensitivity is {:.1%} to {:.1%}.".format(*interval))
    if metrics.home and metrics.home.melanomas:
        reasons.append(f"On its own data it {formatting.describe_rates(metrics.home)}.")
    if metrics.adaptation:
        rates = formatting.describe_rates(metrics.adaptation.before)
        reasons.append(
            f"Before adapting, over all these images, {metrics.adaptation.parent} {rates}."
        )
    findings = [Finding(text) for text in formatting.list_caveats(metrics)]
    if metrics.model.deciding_source and not metrics.headline_source:
        text = (
            f"Too few of these images are from the deciding source, {metrics.model.deciding_source}"
            ", so the figures are over all sources."
        )
        findings.append(Finding(text, "neutral"))
    if _has_more_false_alarms(headline, metrics.home):
        findings.append(Finding("It raises more false alarms than on its own data, beyond noise."))
    if metrics.drift:
        is_suspect = metrics.drift.status in ("drift", "inconclusive")
        findings.append(Finding(describe_drift(metrics.drift), "warn" if is_suspect else "neutral"))
    if metrics.unfamiliar > _MAX_UNFAMILIAR_SHARE * metrics.images:
        share = metrics.unfamiliar / metrics.images
        findings.append(Finding(f"{share:.0%} of these images are unlike the training data."))
    if metrics.cross_validation:
        text = format_headline(metrics.cross_validation, "in cross-validation over all images")
        findings.append(Finding(text, _select_tone(metrics.cross_validation)))
    if weakest := _describe_weakest_subgroup(metrics):
        findings.append(weakest)
    return Answer(format_headline(metrics), _select_tone(metrics), reasons, findings)


def _select_tone(metrics: Metrics) -> Tone:
    status = assess_target(metrics.headline, metrics.model)
    if status == "short":
        return "bad"
    has_doubt = (
        _needs_adaptation(metrics, metrics.home) or metrics.leaked or metrics.model.synthetic
    )
    return "good" if status == "met" and not has_doubt else "warn"


def _list_short_sources(metrics: Metrics) -> list[str]:
    return list_short_sources(metrics.subgroups["source"], metrics.model)


def _flags_most_images(metrics: SubgroupMetrics) -> bool:
    specificity = metrics["specificity"]
    return specificity is not None and specificity < _MIN_SPECIFICITY


def _has_more_false_alarms(metrics: SubgroupMetrics, home: SubgroupMetrics | None) -> bool:
    interval = metrics.intervals.get("specificity")
    home_interval = home.intervals.get("specificity") if home else None
    return bool(interval and home_interval and interval[1] < home_interval[0])


def _has_drift(metrics: Metrics) -> bool:
    return metrics.drift is not None and metrics.drift.status == "drift"


def _needs_adaptation(metrics: Metrics, home: SubgroupMetrics | None) -> bool:
    return (
        assess_target(metrics.headline, metrics.model) == "short"
        or bool(_list_short_sources(metrics))
        or _flags_most_images(metrics.headline)
        or _has_drift(metrics)
        or _has_more_false_alarms(metrics.headline, home)
    )


def _build_adapt_step(run: str, store: str, settings: Mapping[str, Any], data: str) -> Step:
    command = format_adapt_command(store, run, settings)
    return Step(f"Before using it on {data}, adapt the model and its threshold:", command)


def _build_predict_step(run: str, store: str) -> Step:
    command = format_command(store, "predict", "IMAGES", "--model", run, "--out", "review.html")
    return Step("Look at its misses in the report, then score new images:", command)


def _describe_weakest_subgroup(metrics: Metrics) -> Finding | None:
    """Among the subgroups that have enough melanomas for an interval, and not all of them."""
    subgroups = {
        f"{kind} {name}": subgroup
        for kind in ("source", "sex", "age", "site")
        for name, subgroup in metrics.subgroups[kind].items()
        if name != "unknown"
        and subgroup.melanoma_groups >= MIN_GROUPS
        and subgroup.melanomas < metrics.melanomas
        and subgroup.false_negatives
    }
    if not subgroups:
        return None
    name, weakest = min(subgroups.items(), key=lambda item: item[1]["sensitivity"] or 0)
    text = (
        f"Weakest subgroup: {name}, with {weakest.true_positives:,} of {weakest.melanomas:,} "
        f"melanomas caught, {format_share(weakest, 'sensitivity')}."
    )
    return Finding(text, "warn" if assess_target(weakest, metrics.model) == "short" else "neutral")


def _describe_decision(decision: Decision | None, champion: str | None) -> Finding:
    if decision:
        text, tone = _DECISIONS[decision.verdict]
        return Finding(f"{text} {decision.reason}", tone)
    standing = f"The champion stays {champion}." if champion else "The store has no champion."
    return Finding(f"Not challenged, because promote was off. {standing}", "neutral")


def _list_promotion_steps(
    run: str, store: str, decision: Decision | None, champion: str | None
) -> list[Step]:
    verdict = decision.verdict if decision else None
    steps = []
    if verdict == "held":
        text = "To make it the champion and end the hold:"
        steps.append(Step(text, format_command(store, "promote", run, "--release")))
    if verdict == "inconclusive":
        steps.append(Step("Label more images, then run again with promote=true."))
    if champion and verdict != "promoted":
        text = f"See where it differs from the champion, {champion}:"
        command = format_command(store, "compare", champion, run, "--out", "comparison.html")
        steps.append(Step(text, command))
    elif verdict == "rejected":
        steps.append(Step("Add labelled images or train for longer, then run again."))
    return steps
