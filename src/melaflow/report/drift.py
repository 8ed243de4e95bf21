"""The outcome of the drift test in words, for pages and the terminal."""

from melaflow.evaluation.drift import DriftResult
from melaflow.report.formatting import format_count


def describe_drift(result: DriftResult) -> str:
    """For the status `drift`, follow it with the `melaflow adapt` command."""
    groups = format_count(result.groups, "lesion or patient", "lesions or patients")
    return {
        "drift": "As a whole, these images differ from those that set the threshold, so its "
        "promised sensitivity doesn't carry over. The model may miss more melanomas here.",
        "no_drift": "As a whole, these images resemble those that set the threshold.",
        "inconclusive": "These images may differ from those that set the threshold: with "
        f"{groups}, the drift test is inconclusive.",
        "too_few": f"With only {groups}, these images can't be tested for drift.",
        "unavailable": "These images were not tested for drift, since the model has no drift "
        "reference: it is from an earlier release, or had too few held-out images.",
    }[result.status]
