"""The run forms: the settings of all steps and of the registered methods."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from melaflow import settings as core
from melaflow.covd.settings import BackboneSettings, CovdSettings, Loss
from melaflow.errors import Refusal
from melaflow.methods import METHODS

_NAMES = sorted(METHODS)
_MethodName: Any = Literal[*_NAMES]

# KFP's UI lists every pipeline parameter, alphabetically. So only these settings are parameters,
# and the parameter OTHER_SETTINGS holds the rest. KFP itself reads the PlacementSettings.
_PARAMETER_NAMES = {
    *("data", "store", "run_name", "methods", "promote", "deciding_source"),
    *("seed", "split_seed", "split_by", "folds", "image_size", "batch_size"),
    *("covd_backbones", "covd_loss", "covd_epochs", "target_sensitivity", "sensitivity_confidence"),
    *("ablation_losses", "ablation_lambdas", "ablation_seeds"),
    *("model", "adapt_epochs"),
    *core.PlacementSettings.model_fields,
}
OTHER_SETTINGS = "other_settings"
_OTHER_SETTINGS_FIELD: Any = Field(
    {}, description='Any setting of docs/settings.md that has no field here: {"unet_epochs": 5}.'
)


def _merge_settings(*classes: type[core.StepSettings] | None) -> Any:
    """A class with the fields of `classes` in that order. pydantic lists the last base's first."""
    return create_model("Merged", __base__=tuple(filter(None, reversed(classes))))


class _MethodSelection(core.StepSettings):
    methods: Annotated[list[_MethodName], core.Distinct] = Field(
        _NAMES,
        min_length=1,
        description=f"The papers' methods to train and blend: {', '.join(_NAMES)} or"
        f" {'both' if len(_NAMES) == 2 else 'several'}.",
    )


_AllSettings: Any = _merge_settings(
    core.DataSettings,
    core.RunSettings,
    _MethodSelection,
    *(METHODS[name].variant_settings for name in _NAMES),
    core.ExternalSettings,
    core.IngestSettings,
    core.SplitSettings,
    *(step.settings for name in _NAMES for step in METHODS[name].steps),
    core.WeightOverrideSettings,
    core.BlendSettings,
    core.GateSettings,
    core.PlacementSettings,
)


class Settings(_AllSettings):
    """Every setting of a run. Its defaults are the `full` preset."""

    PIPELINE_NAME: ClassVar[str] = "melaflow"

    def select_settings[Subset: core.StepSettings](self, settings_class: type[Subset]) -> Subset:
        return settings_class.parse(self.model_dump(include=set(settings_class.model_fields)))

    @classmethod
    def normalize_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """From Python, a path may be a Path, and a list of one item may be that item."""

        def normalize_value(name: str, value: Any) -> Any:
            field = cls.model_fields.get(name)
            if field and isinstance(field.default, list) and isinstance(value, str | os.PathLike):
                value = [value]
            if isinstance(value, list | tuple):
                return [os.fspath(v) if isinstance(v, os.PathLike) else v for v in value]
            return os.fspath(value) if isinstance(value, os.PathLike) else value

        return {name: normalize_value(name, value) for name, value in values.items()}

    def dump_form(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(self.get_form_fields()))

    @classmethod
    def get_parameter_fields(cls) -> dict[str, FieldInfo]:
        """The parameters of the compiled pipeline."""
        fields = {n: field for n, field in cls.get_form_fields().items() if n in _PARAMETER_NAMES}
        return fields | {OTHER_SETTINGS: _OTHER_SETTINGS_FIELD}

    def dump_parameters(self) -> dict[str, Any]:
        """The pipeline's arguments. OTHER_SETTINGS has the values that aren't the defaults."""
        values, fields = self.dump_form(), self.get_form_fields()
        parameters = {name: values.pop(name) for name in fields if name in _PARAMETER_NAMES}
        changed = {name: value for name, value in values.items() if value != fields[name].default}
        return parameters | {OTHER_SETTINGS: changed}

    @classmethod
    def parse_parameters(cls, parameters: dict[str, Any], compiled: dict[str, Any]) -> Self:
        """A setting that OTHER_SETTINGS omits keeps its `compiled` value, as a parameter does."""
        values = dict(parameters)
        others = values.pop(OTHER_SETTINGS)
        for name in others:
            if name in values:
                raise Refusal(f"{name} has a field of its own. Remove it from {OTHER_SETTINGS}.")
            if name in cls.model_fields and name not in cls.get_form_fields():
                raise Refusal(f"This pipeline doesn't use {name}. Remove it from {OTHER_SETTINGS}.")
        return cls.parse(compiled | others | values)


class AblationSettings(Settings):
    """The ablation's run form. It trains the first of `covd_backbones` alone, many times."""

    PIPELINE_NAME: ClassVar[str] = "melaflow-ablation"

    ablation_losses: list[Loss] = Field(list(get_args(Loss)), min_length=1)
    """Losses to compare, each at covd_lambda: the rows of the CovD paper's Table 1."""
    ablation_lambdas: list[Annotated[float, Field(ge=0, le=100)]] = Field([0.01, 0.05, 0.5, 1.0])
    """Further weights at which the two CovD losses are trained: the paper's Figure 3."""
    ablation_seeds: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([0, 1, 2], min_length=1)
    """Seeds with which each loss and weight is trained."""

    @classmethod
    def get_form_fields(cls) -> dict[str, FieldInfo]:
        data = (core.DataSettings, core.RunSettings, core.IngestSettings, core.SplitSettings)
        training = (BackboneSettings, CovdSettings, core.BlendSettings, core.PlacementSettings)
        used = {name for each in data + training for name in each.model_fields}
        used.add("backbone_weights")
        unused = (Settings.model_fields.keys() - used) | {"masks", "seed", "covd_loss", "folds"}
        return {name: field for name, field in cls.model_fields.items() if name not in unused}


class AdaptationSettings(core.FineTuningSettings, Settings):
    """The run form of `adapt`. The run that it starts from fixes the networks and their sizes."""

    PIPELINE_NAME: ClassVar[str] = "melaflow-adapt"

    model: str = ""
    """The run to adapt. Empty takes the champion, or the latest run that wasn't rejected."""

    @classmethod
    def get_form_fields(cls) -> dict[str, FieldInfo]:
        data = (core.DataSettings, core.RunSettings, core.PlacementSettings)
        fitting = (core.FineTuningSettings, core.BlendSettings, core.GateSettings)
        used = {name for each in data + fitting for name in each.model_fields}
        used = (used | {"model", "split_seed"}) - {"masks", "calibrate"}
        return {name: field for name, field in cls.model_fields.items() if name in used}
