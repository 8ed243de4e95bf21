"""The contents of metrics.json and ablation.json, and the report's gallery.

`melaflow runs` imports this module and `metrics`, so neither may import pandas.
"""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from melaflow.evaluation.drift import DriftResult
from melaflow.model.description import ModelSummary
from melaflow.records import JsonModel, Record

Choice = Literal["keep", "recalibrate", "refit", "fine_tune"]
Interval = tuple[float, float]
Value = Annotated[float | None, AfterValidator(lambda x: None if x is None or math.isnan(x) else x)]
"""JSON has no NaN, so an undefined value is None."""
TargetStatus = Literal["met", "within_noise", "short", "too_few_melanomas", "no_target"]


class Estimates(JsonModel, extra="allow"):
    """A value under each metric's key, and its 95% interval under that key in `intervals`."""

    __pydantic_extra__: dict[str, Value]
    intervals: dict[str, Interval | None]

    def __getitem__(self, key: str) -> float | None:
        """None also for a metric that was added after this record was written."""
        return self.__pydantic_extra__.get(key)


class SubsetEstimates(Estimates):
    images: int


class ClassifierMetrics(Estimates):
    """The values of `metrics.METRICS`, and the confusion matrix."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int


class ModelMetrics(ClassifierMetrics):
    auc_by_source: dict[str, Value]
    threshold: float


class SampleCounts(JsonModel):
    images: int
    melanomas: int
    groups: int
    melanoma_groups: int


class SubgroupMetrics(ClassifierMetrics, SampleCounts):
    masks: int


class EvaluationContext(SampleCounts, Record):
    """The model and the test set that metrics describe."""

    model: ModelSummary
    leaked: int | None = None
    """The test images whose group the model was trained on."""
    left_out_as_seen: int | None = None


class EmptyEvaluation(JsonModel):
    images: Literal[0] = 0
    left_out_as_seen: int


class Adaptation(JsonModel):
    """What `adapt` did to the run `parent`, whose metrics on the same images are `before`."""

    parent: str
    choice: Choice
    before: ClassifierMetrics
    difference: Estimates
    """The adapted model's metrics minus `before`."""
    trained_only: int
    """The images that the parent had seen, and that therefore score nothing."""
    more_melanomas: int
    """The further melanoma groups with which the threshold could leave one more unflagged."""


class Metrics(EvaluationContext):
    """metrics.json, which docs/report.md describes."""

    masks: int
    models: dict[str, ModelMetrics]
    subgroups: dict[str, dict[str, SubgroupMetrics]]
    diagnoses: dict[str, SubsetEstimates]
    calibration: list[SubsetEstimates]
    segmentation: SubsetEstimates | None
    unfamiliar: int
    external: "Metrics | EmptyEvaluation | None" = None
    cross_validation: "Metrics | None" = None
    """With folds: the final model on the test images and, out of fold, on all the others."""
    adaptation: Adaptation | None = None
    skipped: int | None = None
    run: str | None = None
    target_status: TargetStatus | None = None
    """That of `headline`. None in release 0.1."""
    drift: DriftResult | None = None
    """On other data: whether it differs from the images that set the threshold."""
    home: SubgroupMetrics | None = None
    """From `evaluate`: the `headline` of the model's own run."""

    @property
    def final(self) -> ModelMetrics:
        return self.models["final"]

    @property
    def headline_source(self) -> str:
        """The deciding source, if it has enough of these images for a subgroup. Otherwise ""."""
        source = self.model.deciding_source
        return source if source in self.subgroups["source"] else ""

    @property
    def headline(self) -> SubgroupMetrics:
        """The final model's metrics on `headline_source`, or on all images."""
        return (
            self.subgroups["source"][self.headline_source] if self.headline_source else self.overall
        )

    @property
    def overall(self) -> SubgroupMetrics:
        """The final model's metrics with the counts of all images."""
        counts = self.model_dump(include={*SampleCounts.model_fields, "masks"})
        return SubgroupMetrics(
            **counts, **self.final.model_dump(exclude={"auc_by_source", "threshold"})
        )

    @property
    def distinct_models(self) -> dict[str, ModelMetrics]:
        """`models`, without an only member that the final model merely repeats."""
        members = list(self.model.blend_weights)
        keys = {"auc", "true_positives", "false_positives"}
        return {
            name: model
            for name, model in self.models.items()
            if members != [name]
            or model.model_dump(include=keys) != self.final.model_dump(include=keys)
        }


class AblationArm(Estimates, serialize_by_alias=True):
    """One loss at one λ, as means over seeds. `minus` has the paired differences, by other loss."""

    loss: str
    weight: float = Field(alias="lambda")
    auc_by_seed: dict[int, float]
    minus: dict[str, Estimates]


class AblationMetrics(EvaluationContext):
    arms: list[AblationArm]


class GalleryCase(JsonModel):
    """`image`, its translucent Grad-CAM layer `heat` and its `gabor` response are data URIs."""

    image_id: str
    content_hash: str
    diagnosis: str
    source: str
    probability: float
    dice: Value = None
    image: str
    heat: str | None = None
    gabor: str | None = None


class Gallery(Record):
    """gallery.json. `misses` has every missed melanoma. The other lists are samples."""

    misses: list[GalleryCase]
    false_alarms: list[GalleryCase]
    masks: list[GalleryCase]
