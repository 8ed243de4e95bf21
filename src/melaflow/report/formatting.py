"""Numbers and sentences that the pages, Markdown and the terminal share."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime

from melaflow.evaluation.records import Estimates, EvaluationContext, Interval, Metrics
from melaflow.model.description import ModelSummary

DISCLAIMER = "melaflow is a research tool, not a medical device."
HEADLINE = ["auc", "sensitivity", "specificity"]


def format_number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "undefined"
    return f"{value:+z.3f}" if signed else f"{value:z.3f}"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_setting(value: object) -> str:
    """A value as it would be typed after -p."""
    if isinstance(value, list):
        return ", ".join(format_setting(item) for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def format_list(items: Iterable[str], conjunction: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_share(estimates: Estimates, key: str) -> str:
    """A proportion that is defined, as a percentage with its interval."""
    value, interval = estimates[key], estimates.intervals.get(key)
    return f"{value:.1%}" + (" ({:.1%} to {:.1%})".format(*interval) if interval else "")


def format_false_alarm_rate(specificity: float | None) -> str:
    """False alarms per 100 images without melanoma."""
    return "undefined" if specificity is None else f"{100 * (1 - specificity):.0f}"


def describe_rates(metrics: Estimates) -> str:
    """The end of a sentence about a model, for images that include a melanoma."""
    rate = format_false_alarm_rate(metrics["specificity"])
    return f"caught {metrics['sensitivity']:.1%}, with false alarms at {rate} per 100"


def format_verdict(metrics: Metrics) -> str:
    """The final model's confusion matrix in one sentence, on the deciding source if any."""
    headline, source = metrics.headline, metrics.headline_source
    alarms = format_count(headline.false_positives, "false alarm")
    others = format_count(headline.images - headline.melanomas, "other image")
    others += f" from {source}" if source else ""
    if not headline.melanomas:
        return f"No melanoma to catch, and {alarms} among {others}."
    melanomas = format_count(headline.melanomas, "melanoma image")
    return (
        f"Catches {headline.true_positives:,} of {melanomas} and misses "
        f"{headline.false_negatives:,}, at {alarms} among {others}."
    )


def is_crop_blended(model: ModelSummary) -> bool:
    """Whether the final score depends on the crop around the U-Net's mask."""
    return bool(model.blend_weights.get("aoa_gru"))


def describe_threshold(model: ModelSummary) -> str:
    """The images that set a model's threshold, and its lower bounds on sensitivity.

    "Held-out" covers validation rows and the out-of-fold rows of a folded or adapted run.
    """
    if not model.calibrated:
        return "It applies to the raw, uncalibrated output."
    target = format_percent(model.target_sensitivity)
    if model.promises is None or model.sensitivity_confidence is None:  # Release 0.1.
        return f"It was set on validation images to catch {target} of melanomas on average."

    bounds = {bound.source or "all sources together": bound for bound in model.promises}
    [source] = [name for name, bound in bounds.items() if bound.sets_threshold]
    count = bounds[source].melanoma_groups
    groups = format_count(count, "lesion or patient", "lesions or patients")
    sentences = [f"It was set on the held-out melanomas of {source} ({groups})."]
    confidence = format_percent(model.sensitivity_confidence)
    below_target = {
        name: f"{math.floor(100 * bound.sensitivity)}% in {name} (from {bound.melanoma_groups:,})"
        for name, bound in bounds.items()
        if bound.sensitivity < model.target_sensitivity
    }
    if reached := [name for name in bounds if name not in below_target]:
        sentences.append(
            f"With {confidence} confidence it catches at least {target} of new melanomas in "
            f"{', in '.join(reached)}."
        )
    if below_target:
        sentences.append(
            f"With too few held-out melanomas to promise {target}, it promises with "
            f"{confidence} confidence only {', '.join(below_target.values())}."
        )
    if (source := model.deciding_source) and source not in bounds:
        sentences.append(f"No held-out melanoma is from {source}, so it promises nothing there.")
    return " ".join(sentences)


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.4g}%"


def list_caveats(metrics: EvaluationContext) -> list[str]:
    """Warnings about synthetic data, leakage and excluded images."""
    caveats = []
    if metrics.model.synthetic:
        caveats.append(
            "Synthetic data: the model was trained on generated images, and these figures say "
            "nothing about real skin."
        )
    if metrics.leaked:
        caveats.append(
            f"Split by image: {metrics.leaked:,} of the {metrics.images:,} test images show "
            "a lesion or patient that the model was built on, so these figures are inflated."
        )
    if metrics.left_out_as_seen:
        caveats.append(describe_excluded_images(metrics.left_out_as_seen))
    return caveats


def describe_excluded_images(image_count: int, model: str = "the model") -> str:
    images = format_count(image_count, "image")
    return f"Left out: {images} that {model} has seen, or whose lesion or patient it has seen."


def interpret_interval(interval: Interval | None) -> str:
    """The sign of a paired difference, if its interval excludes zero."""
    if interval is None:
        return "too few cases to tell"
    return "higher" if interval[0] > 0 else "lower" if interval[1] < 0 else "within noise"
