"""The settings that belong to no single method, each with its name, default and description.

A class holds what one step receives, so that its cache key depends only on its own settings.
`melaflow.form` merges the classes into the run form.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from melaflow.errors import Refusal, suggest_nearest_name


def _validate_distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("Name each only once")
    return names


Distinct = AfterValidator(_validate_distinct)
Fraction = Annotated[float, Field(gt=0, lt=1)]


class StepSettings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def get_form_fields(cls) -> dict[str, FieldInfo]:
        """The settings of the run form."""
        return cls.model_fields

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, refusing with every problem at once."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                name = str(problem["loc"][0])
                if problem["type"] == "extra_forbidden":
                    suggestion = suggest_nearest_name(name, cls.model_fields)
                    problems.append(f"No setting {name!r}. {suggestion}")
                else:
                    reason = problem["msg"].removeprefix("Value error, ")
                    problems.append(f"{name}={problem['input']!r}: {reason}.")
            raise Refusal("\n".join(dict.fromkeys(problems))) from None


class DataSettings(StepSettings):
    data: list[str] = ["s3://melaflow/data"]
    """Directories, zips or s3:// prefixes with labelled images."""
    masks: list[str] = []
    """Further sources of images with lesion masks, for the U-Net alone. They need no labels."""
    label_map: list[str] = []
    """Meanings of unknown labels, each as LABEL=DIAGNOSIS: MM=melanoma. *=other covers the rest."""
    corrections: str = ""
    """A table of image ids and labels that overrides the sources' own labels."""
    image_column: str = ""
    """The label table's image column, if it has an unusual name."""
    label_column: str = ""
    """The label table's label column, if it has an unusual name."""
    patient_column: str = ""
    """The patient column, if its name is unusual; folder for directory names; none for neither."""
    lesion_column: str = ""
    """The lesion column, if its name is unusual; folder for directory names; none for neither."""
    patient_ids: Literal["auto", "shared", "per_source"] = "auto"
    """Whether two sources number their patients together (shared) or separately (per_source)."""


class IngestSettings(StepSettings):
    image_size: int = Field(224, ge=32, le=1024)
    """Side in pixels of the square that every image is resized to."""


class SplitSettings(StepSettings):
    split_by: Literal["group", "image"] = "group"
    """group keeps a patient or lesion on one side. image leaks lesions, as the papers do."""
    split_seed: int = Field(0, ge=0, lt=2**31)
    """Decides which groups go to train, validation and test."""
    split_fractions: list[Fraction] = Field([0.5, 0.25, 0.25], min_length=3, max_length=3)
    """Fractions of train, validation and test."""
    folds: int = Field(1, ge=1, le=10)
    """Cross-validation folds of train and validation together, each with networks of its own."""
    holdout_fraction: float = Field(0.2, ge=0.05, le=0.5)
    """Fraction of train that ResNet50 and the U-Net leave to the elastic net and the GRU."""

    @field_validator("split_fractions")
    @classmethod
    def _validate_sum(cls, fractions: list[float]) -> list[float]:
        if abs(sum(fractions) - 1) > 1e-6:
            raise ValueError("The three fractions must sum to 1")
        return fractions


def refuse_promotion_by_image(split_by: str) -> None:
    """Guard every promotion: a split by image leaks lesions from train into test."""
    if split_by == "image":
        raise Refusal(
            "A run that is split by image is never promoted, since its metrics are inflated."
            " Train with split_by=group, or set promote=false."
        )


class SeedSettings(StepSettings):
    seed: int = Field(0, ge=0, lt=2**31)
    """Seed of everything in training. It doesn't move the split."""


class NetworkSettings(SeedSettings):
    batch_size: int = Field(64, ge=2, le=4096)
    """Images in a training step."""
    weights: str = Field("pretrained", min_length=1)
    """pretrained (from Hugging Face), a directory or s3:// prefix of NAME.safetensors, or none."""


class WeightOverrideSettings(StepSettings):
    backbone_weights: list[str] = []
    """Weights of your own for single networks, each as TIMM_NAME=FILE.safetensors."""

    @field_validator("backbone_weights")
    @classmethod
    def _validate_entries(cls, entries: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[^=]+=.+\.safetensors", entry) for entry in entries):
            raise ValueError("Write each as TIMM_NAME=FILE.safetensors")
        _validate_distinct([entry.partition("=")[0] for entry in entries])
        return entries

    def get_weight_files(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.backbone_weights)


class ClassifierSettings(NetworkSettings):
    targets: Literal["diagnoses", "binary"] = "diagnoses"
    """Train on the finer diagnoses where the data has them, or on melanoma against the rest."""
    freeze_first_layers: bool = True
    """Leave a pretrained classifier's first layers untrained, which is faster."""
    balance_sources: bool = False
    """Sample each source with the same share of melanomas, so that no network learns its share."""
    views: int = 4
    """Flipped, rotated and zoomed views that are averaged to score an image: 1, 2, 4 or 8."""

    @field_validator("views")
    @classmethod
    def _validate_views(cls, views: int) -> int:
        if views not in (1, 2, 4, 8):
            raise ValueError("Input should be 1, 2, 4 or 8")
        return views


class FineTuningSettings(SeedSettings):
    adapt_epochs: int = Field(4, ge=0, le=10_000)
    """Passes over the clinic's images in each fine-tuning. 0 trains no network."""
    adapt_learning_rate: float = Field(7e-4, gt=0, le=10)
    """Peak learning rate of the fine-tuning. Vision transformers take a tenth of it."""
    adapt_batch_size: int = Field(16, ge=2, le=4096)
    """Images in a step of the fine-tuning."""


class DecidingSettings(StepSettings):
    deciding_source: str = ""
    """The source, such as your own clinic, whose images set the threshold and decide promotion."""


class BlendSettings(DecidingSettings):
    target_sensitivity: Fraction = 0.9
    """Fraction of melanomas that the threshold is set to catch."""
    sensitivity_confidence: float = Field(0.95, ge=0.5, lt=1)
    """Probability that the threshold reaches target_sensitivity on new images."""
    calibrate: bool = True
    """Calibrate and set thresholds on validation. Off: 0.5 on the raw output, as in the papers."""


class GateSettings(DecidingSettings):
    promote: bool = False
    """Make this run the champion if it beats the current one."""
    min_auc: float = Field(0.85, ge=0, le=1)
    """Test AUC within sources below which a run is never promoted."""
    min_sensitivity: float = Field(0.8, ge=0, le=1)
    """Test sensitivity below which a run is never promoted."""
    min_specificity: float = Field(0.2, ge=0, le=1)
    """Test specificity within sources below which a run is never promoted."""
    auc_margin: float = Field(0.02, ge=0, le=1)
    """Largest loss of AUC against the champion that is tolerated, overall and on each source."""
    min_melanomas: int = Field(30, ge=1)
    """With fewer melanoma groups, or other groups, to compare on, the verdict is inconclusive."""


class PlacementSettings(StepSettings):
    gpus: str = Field("1", pattern=r"^[01]$", coerce_numbers_to_str=True)
    """GPUs for each step that runs a network: 1, or 0 on a CPU cluster."""
    gpu_resource: str = "nvidia.com/gpu"
    """The Kubernetes resource name of a GPU."""
    node_selector: dict[str, str] = {}
    """Node labels that steps with a network require."""
    tolerations: list[dict[str, Any]] = [
        {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    """Taints that steps with a network tolerate."""


class RunSettings(StepSettings):
    store: str = "s3://melaflow/store"
    """Where runs and the champion are kept: s3://bucket/prefix, or a local directory."""
    run_name: str = Field("", pattern=r"^([A-Za-z0-9][A-Za-z0-9._-]{0,99})?$")
    """The run's name in the store. Empty gives a unique one."""


class ExternalSettings(StepSettings):
    SHARED: ClassVar[tuple[str, ...]] = ("label_map", "patient_ids")
    """The DataSettings that also apply to external_data."""

    external_data: list[str] = []
    """Labelled data from other clinics, on which the finished model is also evaluated."""
