"""A model's metadata, which is importable without torch."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from melaflow.records import JsonModel, Record


class SensitivityGuarantee(JsonModel):
    """The lower confidence bound on the sensitivity in `source`. "" means all sources."""

    source: str
    melanoma_groups: int
    sensitivity: float
    sets_threshold: bool


class OperatingPoint(JsonModel):
    """The final model's threshold if the run had been given this `target_sensitivity`."""

    target_sensitivity: float
    threshold: float


class ModelSummary(JsonModel):
    """The `model` section of metrics.json. The optional fields are None in release 0.1."""

    calibrated: bool
    target_sensitivity: float
    sensitivity_confidence: float | None = None
    promises: list[SensitivityGuarantee] | None = None
    operating_points: list[OperatingPoint] | None = None
    deciding_source: str
    blend_weights: dict[str, float]
    pseudo_masks: bool
    synthetic: bool


class MemberDescription(JsonModel):
    """`config` holds the constructor arguments of the method's member class."""

    method: str
    config: dict[str, Any]
    fold_configs: list[dict[str, Any]] | None = None
    """For a FoldEnsemble, the `config` of each fold."""


class ModelDescription(ModelSummary, Record):
    """model.json. `save_model` sets `versions` and `sha256`."""

    image_size: PositiveInt
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]]
    members: list[MemberDescription]
    versions: dict[str, str] | None = None
    sha256: dict[str, str] = Field(default_factory=dict)
