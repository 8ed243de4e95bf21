"""The records that steps pass as parameters.

A job holds a cached step's settings, and digests of whatever else its result depends on. It is the
step's cache key, together with the input artifacts.
"""

from pydantic import BaseModel, JsonValue

from melaflow.records import Decision
from melaflow.settings import BlendSettings, FineTuningSettings, IngestSettings, SplitSettings


class IngestJob(BaseModel):
    step: str
    settings: IngestSettings
    listing: str
    code: str
    """Every cached step descends from ingest, so this digest is in all their cache keys."""


class SplitJob(BaseModel):
    settings: SplitSettings
    anchor: str


class TrainingJob(BaseModel):
    step: str
    settings: dict[str, JsonValue]
    """The fields of the settings class in the step's spec."""
    variant: str
    weights: str
    fold: int | None = None
    """The fold whose rows the step doesn't receive."""
    trial: str = ""
    """In an ablation, replaces `variant` in the step's title and in `step_seconds`."""


class ParentReference(BaseModel):
    """The run that is adapted. `digest` covers its files, since a pruned run's name is reusable."""

    store: str
    run: str
    digest: str


class AdaptationSplitJob(BaseModel):
    parent: ParentReference
    split_seed: int
    patient_ids: str


class FineTuningJob(BaseModel):
    parent: ParentReference
    settings: FineTuningSettings


class AdaptationBlendJob(BaseModel):
    parent: ParentReference
    settings: BlendSettings


class PipelineResult(BaseModel):
    """The output of the last step. An ablation has only `report`, the location of its page."""

    report: str
    run: str = ""
    decision: Decision | None = None
