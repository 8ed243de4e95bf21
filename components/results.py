"""From trained members to a published run."""

from typing import Any

from kfp import dsl
from kfp.dsl import Artifact, Dataset, Input, Model, Output

from melaflow.components import ui
from melaflow.components.definition import component, declare_inputs
from melaflow.components.runtime import get_directory, is_placeholder, parse_parameters, run_step
from melaflow.methods import METHODS
from melaflow.settings import BlendSettings
from melaflow.workflows.jobs import PipelineResult


@component
@declare_inputs({}, **{f"{name}_members": Input[list[Model]] for name in METHODS})
def blend(
    job: str,
    gpus: str,
    validation: Input[Dataset],
    model: Output[Model],
    history: Output[Artifact],
    member: Input[Model] = None,
    **inputs: Any,
) -> None:
    """Weighs and calibrates one `member`, or each method's members, and fits the thresholds."""
    members = [member] if member else []
    members += [each for name in METHODS for each in inputs[f"{name}_members"] or []]
    with run_step("blend", members, [model, history], gpus=gpus):
        from melaflow.model.blend import blend_members

        blend_members(
            [get_directory(each) for each in members],
            get_directory(validation),
            BlendSettings.model_validate_json(job),
            model=get_directory(model),
            history=get_directory(history),
        )


@component
def evaluate(
    gpus: str,
    model: Input[Model],
    history: Input[Artifact],
    test: Input[Dataset],
    external: Input[Dataset],
    evaluation: Output[Artifact],
    metrics: Output[dsl.Metrics],
    curves: Output[dsl.ClassificationMetrics],
    summary: Output[dsl.Markdown],
) -> None:
    """Scores the test images as `melaflow predict` does, and computes the metrics."""
    with run_step("evaluate", [model, external], [evaluation], gpus=gpus):
        from melaflow.workflows.evaluate import evaluate_test_set

        evaluate_test_set(
            get_directory(model),
            get_directory(test),
            get_directory(history),
            get_directory(evaluation),
            None if is_placeholder(external) else get_directory(external),
        )
        ui.log_evaluation(get_directory(evaluation), metrics, curves, summary)


@component
def publish(
    parameters: str,
    job_id: str,
    model: Input[Model],
    test: Input[Dataset],
    evaluation: Input[Artifact],
    record: Input[Artifact],
    report: Output[dsl.HTML],
) -> dict:
    """Compares with the champion, renders the report and writes the run to the store."""
    with run_step("publish"):
        from melaflow.registry.publish import publish_run

        published = publish_run(
            parameters=parse_parameters(parameters, [evaluation]),
            job_id=job_id,
            model=get_directory(model),
            test=get_directory(test),
            evaluation=get_directory(evaluation),
            record=get_directory(record),
        )
        ui.write_artifact(report, published.report_html)
        return PipelineResult(
            run=published.run, report=published.report_location, decision=published.decision
        ).model_dump(mode="json", exclude_none=True)
