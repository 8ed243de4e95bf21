"""The result of `melaflow compare`, which `--json` prints."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from melaflow.evaluation.records import Estimates, Interval, SubgroupMetrics, TargetStatus
from melaflow.records import Decision, JsonModel

DataChange = Literal["added", "removed", "relabelled", "in another split"]


class ComparedRun(JsonModel):
    """`metrics` and `by_source` are on the images that are new to all runs, if there are any."""

    run: str
    published: datetime
    decision: Decision | None
    threshold: float
    target_sensitivity: float | None
    target_status: TargetStatus | None
    short_sources: list[str]
    metrics: SubgroupMetrics | None
    by_source: dict[str, SubgroupMetrics]

    @property
    def is_rejected(self) -> bool:
        return self.decision is not None and self.decision.verdict == "rejected"


class AucDifference(JsonModel):
    auc: float
    baseline_auc: float
    difference: float
    interval: Interval


class RunPair(JsonModel):
    """`run` minus `baseline`, on the images that are new to both."""

    run: str
    baseline: str
    images: int
    adapted: bool = False
    """Whether `run` was adapted from `baseline`. The figures are then cross-validated."""
    differences: Estimates | None = None
    """On the deciding source alone, if there is one."""
    auc: AucDifference | None = None
    """The gate's statistic. None with too few groups."""
    by_source: dict[str, AucDifference] = Field(default_factory=dict)
    leader: str | None = None
    """The run whose AUC is higher beyond noise."""
    worse_on: list[str] = Field(default_factory=list)
    """The sources on which `leader` loses more than auc_margin."""
    now_caught: int = 0
    now_missed: int = 0
    new_false_alarms: int = 0
    false_alarms_gone: int = 0


class Disagreement(JsonModel):
    """An image that one run flags and another doesn't. The dictionaries are by run."""

    image_id: str
    content_hash: str
    label: int
    source: str
    probability: dict[str, float]
    flagged: dict[str, bool]


class Recommendation(JsonModel):
    """`basis` is the criterion that left `run` alone. docs/report.md lists them in order."""

    run: str | None
    basis: Literal["rejected", "held", "gate", "target", "auc", "false_alarms", "champion", "tie"]
    candidates: list[str]
    """The runs that no criterion excluded."""


class Comparison(JsonModel):
    """`data` is empty for a comparison on the runs' stored test predictions."""

    recommendation: Recommendation
    champion: str | None
    held: bool
    data: list[str]
    adapted: bool
    """Whether the runs are a parent and its adaptations, on the images of those adaptations."""
    deciding_source: str
    source_count: int
    left_out_as_seen: int
    runs: list[ComparedRun]
    pairs: list[RunPair]
    differing_parameters: dict[str, list[Any]]
    data_changes: dict[str, dict[DataChange, int]]
    """By run, the images that differ from the first run's."""
    disagreements: list[Disagreement]

    def get_run(self, name: str) -> ComparedRun:
        return next(run for run in self.runs if run.run == name)
