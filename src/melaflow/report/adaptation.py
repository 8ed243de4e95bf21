"""The sentences and the table that say what `adapt` did, and what it gained."""

from melaflow.evaluation.records import Metrics
from melaflow.report import formatting, tables

_CHOICES = {
    "keep": "No other ranking of the images was clearly better, so {} has only a new threshold.",
    "recalibrate": "No other ranking of the images was clearly better, so {} is only recalibrated.",
    "refit": "The networks of {} are unchanged, with a new blend, calibration and threshold.",
    "fine_tune": "{} was fine-tuned on these images, and given a new threshold.",
}


def describe_adaptation(metrics: Metrics) -> list[str]:
    """The change on the clinic's images, then what was done, then what would improve it."""
    adaptation = metrics.adaptation
    if adaptation is None:
        return []
    before, after, model = adaptation.before, metrics.final, metrics.model
    aucs = " to ".join(formatting.format_number(each["auc"]) for each in (before, after))
    gain = formatting.interpret_interval(adaptation.difference.intervals["auc"])
    change = f"The AUC went from {aucs} ({gain})."
    if adaptation.choice in ("keep", "recalibrate"):
        # The published model's AUC is the parent's, whatever the folds' own choices gave.
        auc = formatting.format_number(before["auc"])
        change = f"The images keep their order, at an AUC of {auc}."
    sentences = [
        f"Before, {adaptation.parent} caught {before.true_positives:,} of these melanoma images at "
        f"{formatting.format_count(before.false_positives, 'false alarm')}. {change}",
        _CHOICES[adaptation.choice].format(adaptation.parent),
        "Each image was scored by networks, a blend and a threshold that were fitted without it.",
    ]
    if adaptation.trained_only:
        images = formatting.format_count(adaptation.trained_only, "image")
        sentences.append(f"Not in these figures: {images} that {adaptation.parent} had seen.")
    [bound] = [each for each in model.promises or [] if each.sets_threshold]
    more = formatting.format_count(
        adaptation.more_melanomas, "more lesion or patient", "more lesions or patients"
    )
    target = formatting.format_percent(model.target_sensitivity)
    if bound.sensitivity < model.target_sensitivity:
        promised = f"{int(100 * bound.sensitivity)}%"
        gain = f"raise the promised sensitivity from {promised} to {target}"
    else:
        gain = (
            f"allow a higher threshold, with fewer false alarms, for the same promise of {target}"
        )
    return [*sentences, f"{more} with melanoma would {gain}."]


def build_adaptation_table(metrics: Metrics) -> tables.Table:
    assert metrics.adaptation is not None
    rows = {f"Before: {metrics.adaptation.parent}": metrics.adaptation.before}
    table = tables.build_metrics_table("Model", rows | {"After": metrics.final})
    difference = metrics.adaptation.difference
    cells = [tables.MetricCell.from_estimates(difference, key, True) for key in formatting.HEADLINE]
    table.rows.append(["Change", *cells])
    return table
