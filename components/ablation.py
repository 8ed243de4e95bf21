"""The two steps that only the ablation has."""

from kfp.dsl import HTML, Artifact, Dataset, Input, Markdown, Model, Output

from melaflow.components import ui
from melaflow.components.definition import component
from melaflow.components.runtime import get_directory, parse_parameters, run_step
from melaflow.workflows.jobs import TrainingJob


@component
def evaluate_trial(
    job: str,
    gpus: str,
    model: Input[Model],
    history: Input[Artifact],
    test: Input[Dataset],
    evaluation: Output[Artifact],
) -> None:
    """Scores the test images with one trial's model."""
    parsed = TrainingJob.model_validate_json(job)
    with run_step("evaluate", [model], [evaluation], gpus=gpus, label=parsed.trial):
        from melaflow.workflows.ablation import write_trial_metadata
        from melaflow.workflows.evaluate import evaluate_test_set

        evaluate_test_set(*map(get_directory, [model, test, history, evaluation]))
        write_trial_metadata(get_directory(evaluation), parsed)


@component
def publish_ablation(
    parameters: str,
    evaluations: Input[list[Artifact]],
    record: Input[Artifact],
    report: Output[HTML],
    summary: Output[Markdown],
) -> dict:
    """Renders the CovD paper's Table 1 and Figure 3 from all trials into the store.

    `record` is not read. KFP's launcher reaches earlier runs' artifacts only if some input starts
    with one, and the split's `record` is cached whenever a trial is.
    """
    with run_step("publish"):
        from melaflow.workflows.ablation import publish_trials

        directories = [get_directory(evaluation) for evaluation in evaluations]
        result, location = publish_trials(parse_parameters(parameters, evaluations), directories)
        ui.write_artifact(report, result.html)
        ui.write_artifact(summary, result.markdown)
        return {"report": location}
