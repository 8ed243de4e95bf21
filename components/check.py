"""The first step of each pipeline. It is never cached, so it outputs only plain values."""

from typing import TYPE_CHECKING, Any, NamedTuple

from melaflow.components.definition import component, declare_inputs
from melaflow.components.runtime import run_step
from melaflow.form import AblationSettings, AdaptationSettings, Settings
from melaflow.methods import METHODS

if TYPE_CHECKING:
    from melaflow.workflows.plan import Plan

# JSON text preserves integers and key order, unlike a KFP dict. A method's output has the items of
# its loop: for each member, the jobs by `job_key`.
_RECORDS = ("ingest", "external", "split", "blend", "parameters")
_FIELDS = dict.fromkeys(_RECORDS, str) | dict.fromkeys(METHODS, list[dict])
_Outputs = NamedTuple("_Outputs", list(_FIELDS.items()))  # type: ignore[misc]


class _AdaptationOutputs(NamedTuple):
    ingest: str
    split: str
    fine_tune: str
    blend: str
    parameters: str


@component
@declare_inputs(Settings.get_parameter_fields())
def check(compiled_settings: dict, **form: Any) -> _Outputs:
    """Validates the settings, fingerprints the data, and gives each step its job."""
    with run_step("check"):
        from melaflow.workflows.plan import plan_run

        return _serialize_plan(plan_run(Settings.parse_parameters(form, compiled_settings)))


@component
@declare_inputs(AblationSettings.get_parameter_fields())
def check_ablation(compiled_settings: dict, **form: Any) -> _Outputs:
    """Validates the settings, fingerprints the data, and lists the trials."""
    with run_step("check"):
        from melaflow.workflows.plan import plan_ablation

        settings = AblationSettings.parse_parameters(form, compiled_settings)
        return _serialize_plan(plan_ablation(settings))


@component
@declare_inputs(AdaptationSettings.get_parameter_fields())
def check_adaptation(compiled_settings: dict, **form: Any) -> _AdaptationOutputs:
    """Validates the settings and the run to adapt, and fingerprints the data."""
    with run_step("check"):
        from melaflow.workflows.plan import plan_adaptation

        plan = plan_adaptation(AdaptationSettings.parse_parameters(form, compiled_settings))
        return _AdaptationOutputs(*(record.model_dump_json() for record in plan))


def _serialize_plan(plan: "Plan") -> _Outputs:
    records = [getattr(plan, name) for name in _RECORDS]
    outputs: list[Any] = [record.model_dump_json() if record else "null" for record in records]
    for name, method in METHODS.items():
        members = [zip(method.steps, jobs, strict=True) for jobs in plan.members.get(name, [])]
        outputs.append([{s.job_key: job.model_dump_json() for s, job in each} for each in members])
    return _Outputs(*outputs)
