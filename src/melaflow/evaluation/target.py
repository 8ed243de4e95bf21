"""Whether a measured sensitivity meets the model's target_sensitivity."""

from collections.abc import Mapping

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.evaluation.records import SubgroupMetrics, TargetStatus
from melaflow.model.description import ModelSummary


def assess_target(metrics: SubgroupMetrics, model: ModelSummary) -> TargetStatus:
    """A model is "short" only if the whole 95% interval of its sensitivity is below the target."""
    sensitivity, interval = metrics["sensitivity"], metrics.intervals.get("sensitivity")
    if not model.calibrated:
        return "no_target"
    if interval and interval[1] < model.target_sensitivity:
        return "short"
    if sensitivity is None or metrics.melanoma_groups < MIN_GROUPS:
        return "too_few_melanomas"
    return "met" if sensitivity >= model.target_sensitivity else "within_noise"


def list_short_sources(sources: Mapping[str, SubgroupMetrics], model: ModelSummary) -> list[str]:
    """Empty if one of `sources` decides, since the threshold then promises nothing elsewhere."""
    if model.deciding_source in sources:
        return []
    return [name for name in sources if assess_target(sources[name], model) == "short"]
